"""Step models, as a kind of model in the repository."""

from tensorserve.kernels.runtime import Runtime
from tensorserve.models.decoding.step_model import DECODE, StepModel
from tensorserve.models.repository.kind import Kind, Loaded, Source


def _load(source: Source, runtime: Runtime) -> Loaded:
    return Loaded({DECODE.name: StepModel(source.version, runtime).operation})


STEP_DECODER = Kind("step_decoder", _load, tasks=lambda: [("gru", DECODE)])
