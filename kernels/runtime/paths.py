"""Following links."""

from pathlib import Path


def real_path(path: Path) -> Path:
    """As `Path.resolve`, but /proc/PID/root stays.

    KServe links to models in another container through it. Read as text it says "/", which would
    lead to this container's files.
    """
    path = path.absolute()
    real = Path(path.anchor)
    for part in path.parts[1:]:
        real = real.parent if part == ".." else real / part
        if real.is_symlink() and not real.match("/proc/*/root"):
            real = real_path(real.parent / real.readlink())
    return real
