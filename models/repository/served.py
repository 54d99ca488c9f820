"""A loaded model of any kind, as the server sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tritonclient.grpc.model_config_pb2 import ModelConfig

from tensorserve.kernels.errors import NotFoundError, excerpt
from tensorserve.kernels.operation import Operation
from tensorserve.models.repository.effective_config import complete


@dataclass(frozen=True, eq=False)
class ServedModel:
    """One version of a model."""

    name: str
    version: str
    platform: str
    operations: Mapping[str, Operation[Any]]
    max_batch_size: int = 0
    config: ModelConfig = field(default_factory=ModelConfig)
    """The configuration that is in effect, in Triton's schema."""
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The names of an output's classes."""
    uses: Sequence[tuple[str, str | None]] = ()
    """The names and versions of the served models that it calls."""
    findings: object = None
    """What its load learned from those."""
    refusals: Mapping[str, str] = field(default_factory=dict)
    """Why it lacks each task that it seems to have been made for."""

    def operation(self, task: str | None) -> Operation[Any]:
        if task is not None and task not in self.operations:
            why = f" ({self.refusals[task]})" if task in self.refusals else ""
            raise NotFoundError(
                f"the model {excerpt(self.name)} cannot {excerpt(task)}{why}; "
                f"it can: {', '.join(self.operations)}"
            )
        return self.default_operation if task is None else self.operations[task]

    @property
    def default_operation(self) -> Operation[Any]:
        return next(iter(self.operations.values()))


def serve(
    name: str,
    version: str,
    platform: str,
    operations: Mapping[str, Operation[Any]],
    config: ModelConfig | None = None,
    labels: Mapping[str, Sequence[str]] = {},
) -> ServedModel:
    """The configuration is completed from the first operation, which is the default."""
    whole = complete(name, platform, next(iter(operations.values())), config or ModelConfig())
    return ServedModel(name, version, platform, operations, whole.max_batch_size, whole, labels)


def built_in(operation: Operation[Any]) -> ServedModel:
    return serve(operation.name, "1", "tensorserve", {operation.name: operation})


class Versions(NamedTuple):
    """The versions that a model's policy selects, lowest first."""

    served: dict[str, ServedModel]
    failed: Mapping[str, str] = {}
    """Why each of the others cannot be served."""
