"""Private copies of model folders, so that a worker that starts later loads the same bytes."""

import shutil
import tempfile
from pathlib import Path

from tensorserve.kernels.runtime.paths import real_path
from tensorserve.models.repository.layout import version_folders
from tensorserve.models.repository.loading import selected_versions


class Snapshots:
    def __init__(self, root: Path) -> None:
        self._root = root

    def take(self, folder: Path) -> Path:
        """Copy a model, less the versions that its policy leaves out."""
        folder = real_path(folder)
        unused = set(version_folders(folder).values()) - set(selected_versions(folder).values())
        home = Path(tempfile.mkdtemp(dir=self._root))
        try:
            return _mirror(folder, home, unused)
        except BaseException:
            shutil.rmtree(home)
            raise

    def remove(self, snapshot: Path) -> None:
        if snapshot.is_relative_to(self._root):
            shutil.rmtree(self._root / snapshot.relative_to(self._root).parts[0])


def _mirror(path: Path, home: Path, unused: set[Path]) -> Path:
    """Copy a file to its own absolute path under `home`.

    Links stay links, to copies of their targets. ONNX Runtime therefore still refuses weights
    that lie outside a model's folder, as it would in the repository.
    """
    copy = home / path.relative_to(path.anchor)
    if copy.is_symlink() or copy.is_file() or not path.exists():
        return copy
    copy.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():
        target = real_path(path)
        copy.symlink_to(home / target.relative_to(target.anchor))
        # A link to a folder above it would bring in the whole repository, or the whole disk.
        if not path.is_relative_to(target):
            _mirror(target, home, unused)
    elif path.is_dir():
        copy.mkdir(exist_ok=True)
        for child in set(path.iterdir()) - unused:
            _mirror(child, home, unused)
    elif path.is_file():
        shutil.copyfile(path, copy)
    return copy
