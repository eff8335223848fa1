"""The host's memory, within what a container or a job scheduler allows this process."""

import contextlib
import os
import re
from pathlib import Path

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def total_bytes() -> int:
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_cgroup_limits()])


def available_bytes() -> int:
    """How much more this process can take. It needs Linux."""
    resident = _kibibytes(_PROC / "self" / "status", "VmRSS")
    return min([_kibibytes(_PROC / "meminfo", "MemAvailable"), *(limit - resident for limit in _cgroup_limits())])


def _cgroup_limits() -> list[int]:
    """Those of this process's control group and of the groups above it, in version 1 or 2."""
    listing, limits = _PROC / "self" / "cgroup", []
    for line in listing.read_text(encoding="utf-8").splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        root, name = (_CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (_CGROUPS, "memory.max")
        if not controllers or "memory" in controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # the file is missing, or says "max"
                    limits.append(int((root / folder / name).read_bytes()))
    return limits


def _kibibytes(path: Path, field: str) -> int:
    """Returns a field that /proc gives in KiB, as bytes."""
    found = re.search(rf"^{field}:\s*(\d+)".encode(), path.read_bytes(), re.MULTILINE)
    return 1024 * int(found[1]) if found else 0
