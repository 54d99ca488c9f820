"""A WaveFlow model's three operations: synthesize, encode and mel."""

import math
from collections.abc import Callable, Generator
from functools import cached_property
from typing import Any

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.operation import (
    WORK_PER_ELEMENT,
    Cost,
    Job,
    Operation,
    Results,
    Stream,
    Tensors,
)
from tensorserve.kernels.parameters import seed_or_drawn
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.waveflow import signals, streaming
from tensorserve.models.waveflow.config import LAYERS, Precision, WaveFlowConfig
from tensorserve.models.waveflow.declarations import (
    ConditionParameters,
    MelParameters,
    SynthesizeParameters,
    declarations,
)
from tensorserve.models.waveflow.flows import Flows
from tensorserve.models.waveflow.frontend import mel_spectrogram

_HOST_FLOATS_BESIDE_A_GPU = 6


def _finite(result: Array, field: str) -> Array:
    if not np.isfinite(result).all():
        raise InvalidValueError(
            f"the model overflowed on this {field}; a mel must be the natural logarithm of "
            "magnitudes, made with the model's settings, and audio must lie within -1 and 1",
            field,
        )
    return result


class Tasks:
    def __init__(self, config: WaveFlowConfig, weights: dict[str, Array], runtime: Runtime) -> None:
        self.config, self.flows = config, Flows(config, weights, runtime)
        self._work_per_sample = 2.0 * sum(array.size for array in weights.values())

    @cached_property
    def overlap_frames(self) -> int:
        stored = self.config.stream_overlap_frames
        return streaming.measure_overlap(self.flows, self.config) if stored is None else stored

    def operations(self) -> dict[str, Operation[Any]]:
        planners: dict[str, Callable[[Tensors, Any, Runtime], Job]] = {
            "synthesize": self._plan_synthesis,
            "encode": self._plan_encoding,
            "mel": self._plan_mel,
        }
        return {
            each.name: each.planned_by(planners[each.name]) for each in declarations(self.config)
        }

    def _signal(self, tensors: Tensors, name: str) -> Array:
        mel, layout = tensors["mel"], self.config.model
        longest = layout.condition_length(mel.shape[-1], trimmed=False) if mel.shape[-1] else 0
        return signals.signal_batch(tensors[name], name, mel, layout.n_group, longest)

    def _cost(self, samples: int, forward: bool, precision: Precision = "float32") -> Cost:
        layout, bands = self.config.model, self.config.data.n_mels
        height, width = layout.kernel_size
        cached_rows = sum((height - 1) * layout.dilations(layer)[0] for layer in range(LAYERS))
        hidden = 3 if forward else (cached_rows * width + 3) / layout.n_group
        floats = (bands + 1) * (1 + forward) + hidden * layout.channels + 8
        if precision == "int8":
            floats += bands / 4
        on_device = self.flows.device_bytes(samples, forward)
        scratch = int(4 * samples * (_HOST_FLOATS_BESIDE_A_GPU if on_device else floats))
        return Cost(samples * self._work_per_sample, 4 * samples, scratch, on_device)

    def _plan_synthesis(
        self, tensors: Tensors, parameters: SynthesizeParameters, runtime: Runtime
    ) -> Job:
        self.flows.check(precision := parameters.precision)
        mel = signals.mel_batch(tensors["mel"], self.config.data.n_mels, parameters.mel_scale)
        z = self._signal(tensors, "z") if "z" in tensors else None
        samples = self.config.model.default_samples(mel.shape[2]) if z is None else z.shape[1]
        if not samples:
            raise InvalidValueError(f"mel has too few frames ({mel.shape[2]}) for any audio", "mel")
        scalars = {"sample_rate": self.config.data.sample_rate}
        if z is None:
            scalars["seed"] = seed_or_drawn(parameters.seed)
        sigma = self.config.model.sigma if parameters.sigma is None else parameters.sigma

        def noise(item: int) -> "_Noise":
            return _Noise(None if z is None else z[item], [scalars.get("seed", 0), item], sigma)

        def run() -> Results:
            drawn = np.stack([noise(item)(samples) for item in range(len(mel))])
            audio = _finite(self.flows.invert(mel, drawn, 0, precision), "mel")
            return {"audio": audio if tensors["mel"].ndim == 3 else audio[0]}

        def pieces() -> Generator[Results, None, None]:
            for chunk in streaming.stream_chunks(
                self.flows, self.config, mel[0], noise(0), samples, self.overlap_frames, precision
            ):
                yield {"audio": _finite(chunk, "mel")}

        if not parameters.stream:
            return Job(self._cost(len(mel) * samples, False, precision), run, scalars)
        if len(mel) > 1:
            raise InvalidValueError(
                "a stream is one WAV, so it takes one mel, not a batch", "stream"
            )
        window = streaming.longest_window(self.config, self.config.stream_overlap_frames or 0)
        cost = self._cost(min(samples, window), False, precision)
        return Job(cost, run, scalars, lambda: Stream(pieces(), samples))

    def _plan_encoding(
        self, tensors: Tensors, parameters: ConditionParameters, runtime: Runtime
    ) -> Job:
        mel = signals.mel_batch(tensors["mel"], self.config.data.n_mels, parameters.mel_scale)
        audio, sigma = self._signal(tensors, "audio"), self.config.model.sigma

        def run() -> Results:
            z, log_det = self.flows.transform(mel, audio)
            energy = np.square(_finite(z, "audio"), dtype=np.float64).sum(axis=1) / (2 * sigma**2)
            likelihood = (log_det - energy) / z.shape[1] - math.log(sigma * math.sqrt(2 * math.pi))
            results = {"z": z, "log_det": log_det, "log_likelihood": likelihood}
            batched = tensors["mel"].ndim == 3
            return {
                name: np.asarray(array if batched else array[0], np.float32)
                for name, array in results.items()
            }

        return Job(self._cost(audio.size, forward=True), run)

    def _plan_mel(self, tensors: Tensors, parameters: MelParameters, runtime: Runtime) -> Job:
        audio, data = signals.recording_batch(tensors["audio"]), self.config.data
        resampled = audio.shape[1] * data.sample_rate // parameters.sample_rate
        frames = len(audio) * (resampled // data.hop_length + 1)

        def run() -> Results:
            # On a GPU each tile would upload the Fourier basis, which outweighs its work.
            host = runtime.host
            items = [mel_spectrogram(item, parameters.sample_rate, data, host) for item in audio]
            mel, aligned = (
                map(np.stack, zip(*items, strict=True)) if tensors["audio"].ndim == 2 else items[0]
            )
            return {"mel": _finite(mel, "audio"), "audio": aligned}

        size = 4 * frames * (data.n_mels + data.hop_length)
        work = frames * 2 * data.n_fft**2 + WORK_PER_ELEMENT * audio.size
        return Job(Cost(work, size, 2 * size), run, {"sample_rate": data.sample_rate})


class _Noise:
    """Successive pieces of one item's noise, which do not depend on where they are cut."""

    def __init__(self, given: Array | None, seed: list[int], sigma: float) -> None:
        self._given, self._sigma = given, np.float32(sigma)
        self._draw = np.random.default_rng(seed)

    def __call__(self, samples: int) -> Array:
        if self._given is None:
            return self._draw.standard_normal(samples, np.float32) * self._sigma
        piece, self._given = self._given[:samples], self._given[samples:]
        return piece
