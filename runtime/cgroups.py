"""The limits that Linux's control groups put on this process, as Docker, Kubernetes, Slurm and systemd set them.

A limit on any cgroup above the process's own applies too. Version 1 has a tree of cgroups for each controller, and
version 2 has one tree for all; a machine can have both.
"""

import math
from collections.abc import Iterator
from pathlib import Path

MOUNTS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _read(path: Path) -> str:
    """A file's text, or nothing if it is absent, as a controller's files are from a cgroup that does not use it."""
    return path.read_text() if path.exists() else ""


def _number(text: str) -> float:
    """A limit. Version 2 writes "max" for none, and version 1 writes -1 or a huge number."""
    return math.inf if text.strip() in ("", "max", "-1") else int(text)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups and of those above them, in each tree that may have the controller."""
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        tree = MOUNTS / controller if controllers else MOUNTS
        # A container may be shown only its own branch of the tree, while the path still begins at the host's root.
        names = Path(path).parts[1:]
        tails = (Path(*names[start:]) for start in range(len(names)))
        own = next((tail for tail in tails if (tree / tail).is_dir()), Path())
        yield from (tree / each for each in (own, *own.parents))


def _cores_of(cgroup: Path) -> float:
    words = " ".join(_read(cgroup / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")).split()
    if not words:
        return math.inf
    quota, period = words
    return _number(quota) / int(period)


def cpu_quota() -> float:
    """The cores' worth of time that this process may use, or infinity."""
    return min(map(_cores_of, _cgroups("cpu")), default=math.inf)


def _free_bytes_of(cgroup: Path) -> float:
    stat = dict(line.split() for line in _read(cgroup / "memory.stat").splitlines())
    if usage := _read(cgroup / "memory.current"):
        limits = _read(cgroup / "memory.max"), _read(cgroup / "memory.high")  # Past memory.high, a process crawls.
        reclaimable = "active_file", "inactive_file"
    elif usage := _read(cgroup / "memory.usage_in_bytes"):
        limits = _read(cgroup / "memory.limit_in_bytes"), stat.get("hierarchical_memory_limit", "")
        reclaimable = "total_active_file", "total_inactive_file"
    else:
        return math.inf
    page_cache = sum(int(stat.get(name, 0)) for name in reclaimable)
    return max(0, min(map(_number, limits)) - (int(usage) - page_cache))


def free_bytes() -> float:
    """The memory that this process's cgroups may still take, or infinity.

    Page cache counts as free, whether active or not, because the kernel drops it before it enforces a limit.
    """
    return min(map(_free_bytes_of, _cgroups("memory")), default=math.inf)
