"""The table of model kinds."""

from collections.abc import Iterator
from typing import Any

from tensorserve.kernels.operation import Declaration
from tensorserve.models.decoding.kind import STEP_DECODER
from tensorserve.models.generation.kind import ONNX_THAT_MAY_GENERATE, TEXT_GENERATION
from tensorserve.models.pipeline.kind import ENSEMBLE, PIPELINE
from tensorserve.models.tokenizer.kind import TOKENIZER
from tensorserve.models.waveflow.kind import WAVEFLOW

KINDS = (
    WAVEFLOW,
    STEP_DECODER,
    PIPELINE,
    ENSEMBLE,
    ONNX_THAT_MAY_GENERATE,
    TEXT_GENERATION,
    TOKENIZER,
)
"""A version with no manifest is of the first kind that recognises it, so the general come last."""


def documented_tasks() -> Iterator[tuple[str, Declaration[Any]]]:
    """Each is at /v1/models/{name}/TASK. Nothing here comes from a user's repository."""
    for kind in KINDS:
        yield from kind.tasks()
