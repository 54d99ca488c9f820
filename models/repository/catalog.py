"""Which models are being served."""

import logging
import threading
from pathlib import Path
from typing import NamedTuple

from tensorserve.kernels.errors import InvalidValueError, ModelError, NotFoundError, excerpt
from tensorserve.kernels.operations import OPERATIONS
from tensorserve.kernels.runtime import get_runtime
from tensorserve.models.repository.loading import ForeignModelError, load_versions
from tensorserve.models.repository.served import ServedModel
from tensorserve.models.waveflow.model import BUNDLED_VOICE

logger = logging.getLogger("tensorserve")

BUILT_IN = {
    operation.name: ServedModel(operation.name, "1", "tensorserve", {operation.name: operation})
    for operation in OPERATIONS
}
VOICE = "waveflow"


class Entry(NamedTuple):
    versions: dict[str, ServedModel]
    reason: str = ""
    """Why there are no versions."""
    blocks_readiness: bool = False


def holds_onnx_models(root: Path | None) -> bool:
    return root is not None and any(root.glob("*/*/*.onnx"))


class Repository:
    """A request keeps the version that it looked up, so entries can be swapped at any time."""

    def __init__(self, root: Path | None) -> None:
        self._root = root
        self._entries = {name: Entry({"1": model}) for name, model in BUILT_IN.items()}
        self._changing = threading.Lock()

    @property
    def healthy(self) -> bool:
        return not any(entry.blocks_readiness for entry in self.served().values())

    def served(self) -> dict[str, Entry]:
        return self._entries.copy()

    def index(self) -> dict[str, Entry]:
        """Also the folders that have appeared since the start."""
        return dict.fromkeys(self._folders(), Entry({}, "not loaded")) | self._entries

    def get(self, name: str, version: str | None = None) -> ServedModel:
        entry = self._entries.get(name)
        if entry is None:
            raise NotFoundError(f"there is no model {excerpt(name)}")
        if not entry.versions:
            raise NotFoundError(f"the model {excerpt(name)} is unavailable: {entry.reason}")
        if version is None:
            return next(reversed(entry.versions.values()))
        if version not in entry.versions:
            raise NotFoundError(f"the model {excerpt(name)} has no version {excerpt(version)}")
        return entry.versions[version]

    def load_all(self) -> None:
        for name in self._folders():
            try:
                self.load(name)
            except InvalidValueError as error:
                logger.error("Ignoring the folder %r: %s", name, error)
            except (ModelError, NotFoundError) as error:
                foreign = isinstance(error, ForeignModelError)
                logger.log(
                    logging.WARNING if foreign else logging.ERROR,
                    "%r is unavailable: %s",
                    name,
                    error,
                )
                self._entries[name] = Entry({}, str(error), blocks_readiness=not foreign)

    def load(self, name: str) -> None:
        """Load or reload. On failure, whatever was being served stays."""
        folder = self._folder(name)
        with self._changing:
            try:
                self._entries[name] = Entry(load_versions(name, folder, get_runtime()).served)
            except (OSError, MemoryError, InvalidValueError) as error:
                raise ModelError(
                    f"cannot load it: {getattr(error, 'strerror', None) or error!r}"
                ) from None
        logger.info("Loaded %r, versions %s", name, ", ".join(self._entries[name].versions))

    def unload(self, name: str) -> None:
        if name in BUILT_IN or name not in self._entries:
            self._folder(name)
        with self._changing:
            self._entries[name] = Entry({}, "unloaded")
        get_runtime().trim()

    def _folder(self, name: str) -> Path:
        if name in BUILT_IN:
            raise InvalidValueError(f"{name} is the name of a built-in operation")
        # The name picks from a listing and is never joined to a path, so it cannot escape.
        folder = self._folders().get(name)
        if folder is None:
            raise NotFoundError(f"the repository has no model {excerpt(name)}")
        return folder

    def _folders(self) -> dict[str, Path]:
        found = sorted(self._root.iterdir()) if self._root else []
        # A mounted volume has lost+found at its root.
        models = (
            path for path in found if not path.name.startswith((".", "lost+found", "__MACOSX"))
        )
        return {VOICE: BUNDLED_VOICE} | {path.name: path for path in models if path.is_dir()}
