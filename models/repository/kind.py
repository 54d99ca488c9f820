"""What a kind of model tells the repository about itself."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tritonclient.grpc.model_config_pb2 import ModelConfig

from tensorserve.kernels.errors import ModelError, NotFoundError, excerpt
from tensorserve.kernels.operation import Declaration, Operation
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.repository.served import ServedModel

FindModel = Callable[[str, str | None], ServedModel]


class ForeignModelError(ModelError):
    """The folder is meant for another server, and is no reason for this one to be unready."""


def no_models(name: str, version: str | None) -> ServedModel:
    raise NotFoundError(f"there is no model {excerpt(name)}")


class Source(NamedTuple):
    """One stored version. Its files may change or go once it is loaded."""

    name: str
    version: Path
    config: ModelConfig
    """A kind's `load` gets its own copy, and corrects it to what is in effect."""
    find: FindModel = no_models
    """Gives the models that its kind `uses`."""
    findings: object = None
    """From another worker's load of it. They hold even if those models have changed since."""


class Loaded(NamedTuple):
    operations: Mapping[str, Operation[Any]]
    """The first is the default."""
    labels: Mapping[str, Sequence[str]] = {}
    """The names of an output's classes, where the model holds them itself."""
    findings: object = None
    """What was learned from other models, as data that can be pickled."""
    refusals: Mapping[str, str] = {}
    """Why it lacks each task that it seems to have been made for."""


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
    uses: Callable[[Source], Sequence[tuple[str, str | None]]] = lambda source: ()
    """The names and versions of the served models that it calls, which are loaded first."""
