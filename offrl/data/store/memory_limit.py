"""How much memory this process can keep files in."""

import os
from contextlib import suppress
from pathlib import Path

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def memory_cgroups() -> list[Path]:
    """The files with the memory limits of this process's cgroup, and then of those above it."""
    limits = []
    with suppress(OSError):
        for line in (PROC / "self" / "cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            groups = [own := Path(name.lstrip("/")), *own.parents]
            if not controllers:
                limits += [CGROUPS / group / "memory.max" for group in groups]
            elif "memory" in controllers.split(","):
                limits += [CGROUPS / "memory" / group / "memory.limit_in_bytes" for group in groups]
    return [path for path in limits if os.path.exists(path)]


def available_memory() -> int:
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, IndexError):
        sizes.append(int((PROC / "meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024)
    for path in memory_cgroups():
        for limit in (path, path.with_name("memory.high")):
            with suppress(OSError, ValueError):  # "max" is no limit
                sizes.append(int(limit.read_text()))
    return min(sizes)
