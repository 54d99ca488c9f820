"""All that a form needs to know of a model: each task's tensors, parameters and example."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from tensorserve.codecs.dtypes import DTYPE_NAMES
from tensorserve.kernels.operation import Declaration, TensorSpec
from tensorserve.models.repository.served import ServedModel


class TensorDescription(BaseModel):
    name: str
    description: str
    dtype: str | None = Field(description="Null where several will do.")
    shape: list[int] = Field(description="-1 is a variable dimension; [-1] may be any shape.")
    required: bool
    audio: bool = Field(description="Whether it may travel as an audio file.")
    group: Literal["list", "dict"] | None = Field(
        description="Set when this stands for several tensors, in order or by name."
    )
    members: list["TensorDescription"] = Field(description="The tensors of a `dict` group.")


class TaskDescription(BaseModel):
    name: str
    summary: str
    inputs: list[TensorDescription]
    outputs: list[TensorDescription]
    parameters: dict[str, Any] = Field(description="A JSON Schema.")
    example: dict[str, Any] = Field(description="A request, or empty.")


class ModelDescription(BaseModel):
    name: str
    version: str
    platform: str
    tasks: list[TaskDescription] = Field(description="The first is the default on /v2.")


def _tensor(spec: TensorSpec) -> TensorDescription:
    return TensorDescription(
        name=spec.name,
        description=spec.description,
        dtype=None if spec.dtype is None or spec.any_float else DTYPE_NAMES[spec.dtype],
        shape=list(spec.shape),
        required=spec.required,
        audio=spec.audio,
        group=spec.group,
        members=list(map(_tensor, spec.members)),
    )


def _task(name: str, operation: Declaration[Any]) -> TaskDescription:
    return TaskDescription(
        name=name,
        summary=operation.summary,
        inputs=list(map(_tensor, operation.inputs)),
        outputs=list(map(_tensor, operation.outputs)),
        parameters=operation.parameters.model_json_schema(),
        example=dict(operation.example),
    )


def describe(model: ServedModel) -> ModelDescription:
    tasks = [_task(name, operation) for name, operation in model.operations.items()]
    return ModelDescription(
        name=model.name, version=model.version, platform=model.platform, tasks=tasks
    )
