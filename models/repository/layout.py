"""The model repository on disk: REPOSITORY/NAME/VERSION/."""

import errno
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from tensorserve.kernels.errors import ModelError, excerpt

MANIFEST = "model.json"
GRAPH = "model.onnx"
FORMAT_VERSION = 1

Document = TypeVar("Document", bound=BaseModel)


def version_folders(model: Path) -> dict[int, Path]:
    """Lowest version first."""
    folders = model.iterdir() if model.is_dir() else ()
    numbered = (path for path in folders if re.fullmatch(r"0|[1-9][0-9]*", path.name))
    return dict(sorted((int(path.name), path) for path in numbered if path.is_dir()))


def write_version(model: Path, files: Mapping[str, bytes]) -> Path:
    """Add the next version. It appears whole or not at all, and never replaces another."""
    model.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".import-", dir=model) as scratch:
        staged = Path(scratch, "version")
        staged.mkdir()
        for name, content in files.items():
            (staged / name).write_bytes(content)
        while True:
            target = model / str(max(version_folders(model), default=0) + 1)
            try:
                return staged.rename(target)
            except OSError as error:
                # Another import took that number first.
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise


def read_inside(folder: Path, name: str) -> bytes:
    """Read a file that a model's configuration names."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ModelError(f"{excerpt(name)} is outside the model's folder")
    try:
        return (folder / name).read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ModelError(f"cannot read {excerpt(name)}: {reason}") from None


def read_manifest(version: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((version / MANIFEST).read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {MANIFEST}: {error}") from None
    if not isinstance(manifest, dict):
        raise ModelError(f"{MANIFEST} must hold a JSON object")
    if manifest.get("format_version") != FORMAT_VERSION:
        raise ModelError(
            f"{MANIFEST} has format_version {excerpt(manifest.get('format_version'))}; "
            f"this release reads {FORMAT_VERSION}"
        )
    return manifest


def validate(schema: type[Document], content: Any, file: str) -> Document:
    try:
        return schema.model_validate(content)
    except ValidationError as failure:
        error = failure.errors()[0]
        where = ".".join(map(str, error["loc"]))
        message = error["msg"].removeprefix("Value error, ")
        raise ModelError(": ".join(filter(None, [file, where, message]))) from None
