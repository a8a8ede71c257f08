"""How much memory this process can keep files in.

It is read here and not through psutil, which knows nothing of cgroups and so reports the host's memory in a container.
"""

import os
from contextlib import suppress
from pathlib import Path

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")


def memory_cgroups() -> list[Path]:
    """List the files with the memory limits of this process's cgroup, and then of those above it."""
    limits = []
    with suppress(OSError):
        for line in (PROC / "self" / "cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            own = Path(name.lstrip("/"))
            groups = [own, *own.parents]
            if not controllers:  # cgroup v2
                limits += [CGROUPS / group / "memory.max" for group in groups]
            elif "memory" in controllers.split(","):  # cgroup v1
                limits += [CGROUPS / "memory" / group / "memory.limit_in_bytes" for group in groups]
    return [path for path in limits if os.path.exists(path)]


def available_memory() -> int:
    """Return the least, in bytes, of the machine's memory, what Linux says is available, and the cgroups' limits."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, IndexError):
        after_label = (PROC / "meminfo").read_text().split("MemAvailable:")[1]
        kibibytes = int(after_label.split()[0])
        sizes.append(kibibytes * 1024)
    for path in memory_cgroups():
        for limit in (path, path.with_name("memory.high")):
            with suppress(OSError, ValueError):  # "max" is no limit
                sizes.append(int(limit.read_text()))
    return min(sizes)
