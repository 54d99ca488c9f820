"""Which models a repository holds, and which are being served."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tensorserve.kernels.errors import NotFoundError, excerpt
from tensorserve.kernels.operations import OPERATIONS
from tensorserve.models.repository.served import ServedModel, built_in
from tensorserve.models.waveflow.model import BUNDLED_VOICE

BUILT_IN = {operation.name: built_in(operation) for operation in OPERATIONS}
RESERVED = frozenset({"avg_pool3d", "einsum", "shuffle_dim"})
"""No repository has ever served these names. A stored model keeps any later operation's."""
VOICE = "waveflow"


class Entry(NamedTuple):
    versions: Mapping[str, ServedModel] = {}
    failed: Mapping[str, str] = {}
    """Why each of the other versions is not served."""
    reason: str = ""
    """Why there are no versions."""
    blocks_readiness: bool = False


def visible(root: Path | None) -> list[Path]:
    found = sorted(root.iterdir()) if root and root.is_dir() else []
    # A mounted volume has lost+found at its root.
    return [path for path in found if not path.name.startswith((".", "lost+found", "__MACOSX"))]


def model_folders(root: Path | None) -> dict[str, Path]:
    """A name picks from this listing and is never joined to a path, so it cannot escape."""
    return {VOICE: BUNDLED_VOICE} | {path.name: path for path in visible(root) if path.is_dir()}


def holds_onnx_models(root: Path | None) -> bool:
    return root is not None and any(root.glob("*/*/*.onnx"))


class Catalog:
    """A request keeps the version that it looked up, so entries can be swapped at any time."""

    def __init__(self) -> None:
        self.entries = {name: Entry({model.version: model}) for name, model in BUILT_IN.items()}

    def get(self, name: str, version: str | None = None) -> ServedModel:
        entry = self.entries.get(name)
        if entry is None:
            raise NotFoundError(f"there is no model {excerpt(name)}")
        if not entry.versions:
            raise NotFoundError(f"the model {excerpt(name)} is unavailable: {entry.reason}")
        if version is None:
            return [*entry.versions.values()][-1]
        if version in entry.failed:
            raise NotFoundError(f"the model {excerpt(name)} cannot serve {entry.failed[version]}")
        if version not in entry.versions:
            raise NotFoundError(f"the model {excerpt(name)} has no version {excerpt(version)}")
        return entry.versions[version]
