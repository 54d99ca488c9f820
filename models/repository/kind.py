"""What a kind of model tells the repository about itself."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tritonclient.grpc.model_config_pb2 import ModelConfig

from tensorserve.kernels.operation import Declaration, Operation
from tensorserve.kernels.runtime import Runtime


class Source(NamedTuple):
    """One stored version. Its files may change or go once it is loaded."""

    name: str
    version: Path
    config: ModelConfig
    """A kind's `load` gets its own copy, and corrects it to what is in effect."""


class Loaded(NamedTuple):
    operations: Mapping[str, Operation[Any]]
    """The first is the default."""
    labels: Mapping[str, Sequence[str]] = {}
    """The names of an output's classes, where the model holds them itself."""


class Kind(NamedTuple):
    name: str
    """The `platform` in its metadata, and for most kinds the `kind` in their manifest."""
    load: Callable[[Source, Runtime], Loaded]
    """Raises ModelError for a version that cannot be served."""
    recognises: Callable[[Source], bool] | None = None
    """For a kind that is known by its files, and has no manifest."""
    back_ends: frozenset[str] = frozenset()
    """Values of Triton's `platform` and `backend` that this kind stands in for."""
    config_fields: frozenset[str] = frozenset()
    """The fields of `config.pbtxt` that it honours, beyond those that every kind does."""
    tasks: Callable[[], Iterable[tuple[str, Declaration[Any]]]] = tuple
    """For /docs: each task's declaration, after a model on which its example works."""
