"""How many cores this process may keep busy. In a container that is fewer than the machine reports."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(root: Path = Path("/")) -> int:
    """Return the tightest of the CPU affinity, the cgroup quotas under `root` and JupyterHub's CPU_LIMIT."""
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [affinity, _cores(os.environ.get("CPU_LIMIT", ""), "1"), *_cgroup_limits(root)]
    # Round down: two threads on one and a half cores are throttled, and then wait for each other.
    return max(1, math.floor(min(limits)))


def _cgroup_limits(root: Path) -> Iterator[float]:
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        group = PurePosixPath(path.lstrip("/"))
        # A parent's quota binds its children, and a container sees its own group at the top of the mount.
        for folder in (group, *group.parents):
            if not controllers:
                quota, _, period = _read(mount / folder / "cpu.max").partition(" ")
                yield _cores(quota, period)
            elif "cpu" in controllers.split(","):
                version_1 = mount / "cpu" / folder
                yield _cores(_read(version_1 / "cpu.cfs_quota_us"), _read(version_1 / "cpu.cfs_period_us"))


def _cores(quota: str, period: str) -> float:
    """Return quota / period, or infinity for the ways of saying "no limit": "max", -1 and nothing."""
    try:
        cores = float(quota) / float(period)
    except (ValueError, ZeroDivisionError):
        return math.inf
    return cores if cores > 0 else math.inf


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
