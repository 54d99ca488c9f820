"""A user who sends every built-in operation, with ever-changing shapes. NumPy gives the answers."""

import io
import math
from collections.abc import Callable
from random import randint
from typing import Any

import numpy as np
from locust import task

from tensorserve.kernels.arrays import Array
from tensorserve.loadtest.users import CheckingUser, Request, Tensors, is_close

_NOISE = np.random.default_rng(0).standard_normal(2**18, np.float32)
_MEL = np.random.default_rng(0).normal(-4.7, 2, (80, 40)).astype(np.float32)
_SAMPLE_RATE, _HOP = 22050, 256
_BAND_OF_1_KHZ = 26
_NPZ = dict.fromkeys(("Content-Type", "Accept"), "application/x-npz")


def noise(*shape: int) -> Array:
    """From anywhere in the store, so that another caller's answer is a wrong one."""
    size = math.prod(shape)
    start = randint(0, _NOISE.size - size)
    return _NOISE[start : start + size].reshape(shape)


class Mix(CheckingUser):
    def read(self, response: Any) -> Tensors:
        return dict(np.load(io.BytesIO(response.content)))

    def call(
        self, path: str, query: str, is_right: Callable[[Tensors], bool], **tensors: Any
    ) -> Tensors | None:
        np.savez(body := io.BytesIO(), **tensors)
        return self.ask(path, Request(f"/v1/{path}?{query}", body.getvalue(), _NPZ), is_right)

    @task(3)
    def average(self) -> None:
        c, d, h, w = randint(1, 3), randint(1, 8), randint(1, 24), randint(1, 24)
        x = noise(c, 2 * d, 2 * h, 2 * w)
        means = x.reshape(c, d, 2, h, 2, w, 2).mean((2, 4, 6))
        self.call(
            "avg_pool3d",
            "kernel_size=2&stride=2",
            lambda r: is_close(r["output"], means, 1e-5),
            x=x,
        )

    @task
    def maximum(self) -> None:
        c, h, w = randint(1, 3), randint(1, 64), randint(1, 64)
        x = noise(c, 2 * h, 2 * w)
        maxima = x.reshape(c, h, 2, w, 2).max((2, 4))
        self.call(
            "pool", "mode=max&kernel_size=2,2", lambda r: np.array_equal(r["output"], maxima), x=x
        )

    @task(3)
    def contract(self) -> None:
        b, j = randint(1, 6), randint(1, 64)
        left, right = noise(b, randint(1, 64), j), noise(b, j, randint(1, 64))
        self.call(
            "einsum",
            "equation=bij,bjk->bki",
            lambda r: is_close(r["output"], (left @ right).mT, 1e-3),
            left=left,
            right=right,
        )

    @task(2)
    def shuffle(self) -> None:
        x = noise(randint(1, 200), randint(1, 200))

        def is_right(answer: Tensors) -> bool:
            perm = answer["perm"]
            whole = np.array_equal(np.sort(perm), np.arange(x.shape[1]))
            return whole and np.array_equal(answer["output"], x[:, perm])

        self.call("shuffle_dim", "axis=1", is_right, x=x)

    @task(2)
    def synthesize_and_encode(self) -> None:
        """Encoding inverts synthesis, and so checks it."""
        mel = _MEL[:, : randint(8, 40)]
        z = noise(_HOP * mel.shape[1])
        made = self.call(
            "models/waveflow/synthesize", "", lambda r: r["audio"].shape == z.shape, mel=mel, z=z
        )
        if made:
            self.call(
                "models/waveflow/encode",
                "",
                lambda r: is_close(r["z"], z, 0.05),
                mel=mel,
                audio=made["audio"],
            )

    @task
    def mel(self) -> None:
        seconds = np.arange(randint(4000, 20000), dtype=np.float32) / _SAMPLE_RATE
        self.call(
            "models/waveflow/mel",
            f"sample_rate={_SAMPLE_RATE}",
            lambda r: bool(r["mel"][:, 7].argmax() == _BAND_OF_1_KHZ),
            audio=np.sin(2 * np.pi * 1000 * seconds),
        )
