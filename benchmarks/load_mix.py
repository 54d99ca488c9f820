"""A Locust user who sends every operation, with ever-changing shapes, and checks each answer."""

import io
import random
from collections import Counter

import numpy as np
from locust import FastHttpUser, task

from tests.makers import DATA, random_mel

NOISE = np.random.default_rng(0).standard_normal(2**18, np.float32)
GRU = dict(np.load(DATA / "decoder" / "beam_gru.npz"))
MEL = random_mel(40)
outcomes: Counter[str] = Counter()


def tensor(*shape: int) -> np.ndarray:
    return NOISE[: np.prod(shape)].reshape(shape)


def size(low: int, high: int) -> int:
    return random.randint(low, high)


class Mix(FastHttpUser):
    network_timeout = connection_timeout = 120

    def ask(self, path: str, query: str, is_right, **tensors):
        np.savez(body := io.BytesIO(), **tensors)
        headers = dict.fromkeys(("Content-Type", "Accept"), "application/x-npz")
        with self.client.post(
            f"/v1/{path}?{query}", body.getvalue(), name=path, headers=headers, catch_response=True
        ) as response:
            results = np.load(io.BytesIO(response.content)) if response.status_code == 200 else None
            outcome = (
                str(response.status_code)
                if results is None
                else "right"
                if is_right(results)
                else "wrong"
            )
            outcomes[outcome] += 1
            if outcome == "right":
                response.success()
                return results
            response.failure(outcome)
            return None

    @task(3)
    def pool(self):
        c, d, h, w = size(1, 3), size(1, 8), size(1, 24), size(1, 24)
        x = tensor(c, 2 * d, 2 * h, 2 * w)
        self.ask(
            "avg_pool3d",
            "kernel_size=2&stride=2",
            lambda r: np.allclose(
                r["output"], x.reshape(c, d, 2, h, 2, w, 2).mean((2, 4, 6)), atol=1e-5
            ),
            x=x,
        )

    @task(3)
    def contract(self):
        b, j = size(1, 6), size(1, 64)
        left, right = tensor(b, size(1, 64), j), tensor(b, j, size(1, 64))
        self.ask(
            "einsum",
            "equation=bij,bjk->bki",
            lambda r: np.allclose(r["output"], (left @ right).mT, atol=1e-3),
            left=left,
            right=right,
        )

    @task(2)
    def shuffle(self):
        x = tensor(size(1, 200), size(1, 200))
        self.ask(
            "shuffle_dim", "axis=1", lambda r: np.array_equal(r["output"], x[:, r["perm"]]), x=x
        )

    @task(2)
    def synthesize_and_encode(self):
        mel = MEL[:, : size(8, 40)]
        z = tensor(256 * mel.shape[1])
        made = self.ask(
            "models/waveflow/synthesize", "", lambda r: r["audio"].shape == z.shape, mel=mel, z=z
        )
        if made is not None:
            self.ask(
                "models/waveflow/encode",
                "",
                lambda r: np.allclose(r["z"], z, atol=0.05),
                mel=mel,
                audio=made["audio"],
            )

    @task
    def mel(self):
        tone = np.sin(np.arange(size(4000, 20000), dtype=np.float32) * 2 * np.pi * 1000 / 22050)
        self.ask(
            "models/waveflow/mel",
            "sample_rate=22050",
            lambda r: r["mel"][:, 7].argmax() == 26,
            audio=tone,
        )

    @task
    def decode(self):
        query = f"beam_size=3&max_step_num={GRU['max_step_num']}"
        self.ask(
            "models/gru/decode",
            query,
            lambda r: np.array_equal(r["ids"], GRU["ids"]),
            h=GRU["initial_states"],
        )

    @task
    def onnx_model(self):
        x = tensor(size(1, 8), 2)
        self.ask("models/scale/infer", "", lambda r: np.array_equal(r["y"], 2 * x), x=x)
