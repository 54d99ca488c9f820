"""The CPU and memory that this process may really use.

Libraries size themselves from the host, which in a container is far more than its quota.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def cpu_quota(root: Path = Path("/")) -> int:
    limits = [
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ]
    for folder in _control_groups(root, "cpu"):
        match _words(folder, "cpu.max") or _words(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def memory_quota(root: Path = Path("/")) -> int:
    limits = [int(psutil.virtual_memory().total)]
    for folder in _control_groups(root, "memory"):
        words = _words(folder, "memory.max", "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup (version 1 or 2) and its ancestors, any of which may set the limit."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _words(folder: Path, *names: str) -> list[str]:
    files = [folder / name for name in names]
    return [word for file in files if file.exists() for word in file.read_text().split()]
