"""What a pipeline's folder says: its `model.json`, or Triton's `ensemble_scheduling`."""

from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tensorserve.kernels.errors import ModelError, excerpt
from tensorserve.models.repository import layout
from tensorserve.models.repository.triton_config import FILE

_MOST_STEPS = 256


class Step(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str
    version: int | str | None = None
    task: str | None = None
    parameters: dict[str, Any] = {}
    inputs: dict[str, str] = {}
    outputs: dict[str, str] = Field(min_length=1)
    """Both map the model's names to the pipeline's."""

    @property
    def version_name(self) -> str | None:
        return None if self.version is None else str(self.version)


class Definition(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format_version: Literal[1] = 1
    kind: Literal["pipeline"] = "pipeline"
    inputs: list[str]
    outputs: list[str] = Field(min_length=1)
    parameters: list[str] = []
    """Those of the steps' that callers may set. A value in a step is then the default."""
    steps: list[Step] = Field(min_length=1, max_length=_MOST_STEPS)

    def label(self, index: int) -> str:
        return f"step {index + 1} ({self.steps[index].model})"

    def stored_names(self) -> list[str]:
        """The tensors that are used, but neither given nor made."""
        made = {*self.inputs, *(name for step in self.steps for name in step.outputs.values())}
        used = [*(name for step in self.steps for name in step.inputs.values()), *self.outputs]
        return [name for name in dict.fromkeys(used) if name not in made]

    def order(self) -> list[int]:
        """Each step after those whose results it takes."""
        makers: dict[str, int | None] = dict.fromkeys(self.inputs)
        for index, step in enumerate(self.steps):
            for name in step.outputs.values():
                if name in makers:
                    raise ModelError(f"{self.label(index)} makes {excerpt(name)}, which exists")
                makers[name] = index
        needs = {
            index: {
                maker for name in step.inputs.values() if (maker := makers.get(name)) is not None
            }
            for index, step in enumerate(self.steps)
        }
        try:
            return list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            cycle = " -> ".join(map(self.label, error.args[1]))
            raise ModelError(f"its steps form a cycle: {cycle}") from None


def from_manifest(version: Path) -> Definition:
    return layout.validate(Definition, layout.read_manifest(version), layout.MANIFEST)


def from_ensemble(config: ModelConfig) -> Definition:
    steps = [
        {
            "model": step.model_name,
            "version": step.model_version if step.model_version > 0 else None,
            # A protobuf map has no order, and einsum's operands need one.
            "inputs": dict(sorted(step.input_map.items())),
            "outputs": dict(sorted(step.output_map.items())),
        }
        for step in config.ensemble_scheduling.step
    ]
    names = {
        f"{side}s": [each.name for each in getattr(config, side)] for side in ("input", "output")
    }
    return layout.validate(Definition, {**names, "steps": steps}, FILE)
