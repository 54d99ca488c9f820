"""WaveFlow, as a kind of model in the repository."""

from typing import Any

import numpy as np

from tensorserve.kernels.operation import Declaration
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.repository.kind import Kind, Loaded, Source
from tensorserve.models.waveflow import storage
from tensorserve.models.waveflow.declarations import declarations
from tensorserve.models.waveflow.model import BUNDLED_VOICE, WaveFlow, newest_version

_WARM_UP_FRAMES = 4


def _load(source: Source, runtime: Runtime) -> Loaded:
    vocoder = WaveFlow(*storage.read(source.version), runtime)
    bands, group = vocoder.config.data.n_mels, vocoder.config.model.n_group
    vocoder.synthesize(np.full((bands, _WARM_UP_FRAMES * group), -9), z=np.zeros(group))
    return Loaded(vocoder.operations)


def _tasks() -> list[tuple[str, Declaration[Any]]]:
    config = storage.read_config(newest_version(BUNDLED_VOICE))
    return [("waveflow", task) for task in declarations(config)]


WAVEFLOW = Kind("waveflow", _load, tasks=_tasks)
