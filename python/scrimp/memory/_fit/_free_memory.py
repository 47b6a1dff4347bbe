"""What a device has free, for a budget of "auto"."""

from pathlib import Path

import torch

from scrimp.memory._fit._budget import Limit

# The rest is for fragmentation, and for libraries that allocate by themselves.
_USABLE_SHARE_OF_FREE = 0.9


def free_memory(device: torch.device) -> Limit:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:
        free = min(1024 * _field(Path("/proc/meminfo"), "MemAvailable:"), *_free_in_cgroups())
    return Limit(max(1, int(_USABLE_SHARE_OF_FREE * free)))


def _field(path: Path, name: str) -> int:
    rows = (line.split() for line in path.read_text().splitlines())
    return next((int(row[1]) for row in rows if row[0] == name), 0)


def _free_in_cgroups(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> list[int]:
    """A container sees the whole machine's memory in /proc, and is killed at its own limit."""
    free = [1 << 62]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            top, names = root, ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            top = root / "memory"
            names = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (top / level for level in (own, *own.parents)):
            limit, usage = folder / names[0], folder / names[1]
            if limit.exists() and limit.read_text().strip() != "max":
                used = int(usage.read_text()) - _field(folder / "memory.stat", names[2])
                free.append(int(limit.read_text()) - used)
    return free
