"""How much a model's devices can still hold."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from kvexp.models.model import Model

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller (version 2 names none): the limit, the usage, and the statistic of what can be reclaimed.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
# The CPU's and MPS's allocators and oneDNN raise a plain RuntimeError.
_REFUSALS = ("allocate memory", "out of memory", "bad_alloc")
_ONEDNN_REFUSAL = "could not create a primitive"  # with "descriptor" after it, it refuses a shape instead


def room_for_cache(model: Model) -> int:
    """The largest cache that fits, given that each device holds that of its own layers."""
    architecture, sizes = model.architecture, Counter[torch.device]()
    for number, device in model.devices.items():
        sizes[device] += architecture.layers[number].cache_bytes(architecture.max_tokens, 1)
    return min(free_bytes(device) * sizes.total() // size for device, size in sizes.items() if size)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([psutil.virtual_memory().available, *_cgroup_room()])  # MPS shares the machine's memory


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error) if isinstance(error, RuntimeError) else ""
    refused = any(refusal in text for refusal in _REFUSALS) or text.partition("\n")[0] == _ONEDNN_REFUSAL
    return refused or isinstance(error, MemoryError | torch.OutOfMemoryError)


def _cgroup_room() -> Iterator[int]:
    """What each limit of a container or a SLURM job leaves. It may be set on any ancestor of this process's group."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, reclaimable = _CGROUP_FILES[controller]
        own = Path(name.lstrip("/"))
        for folder in (CGROUPS / controller / group for group in (own, *own.parents)):
            try:
                room = int((folder / limit_file).read_text()) - int((folder / usage_file).read_text())
            except (OSError, ValueError):  # not mounted here, or "max"
                continue
            stat = folder / "memory.stat"
            counts = dict(map(str.split, stat.read_text().splitlines())) if stat.exists() else {}
            yield max(0, room + int(counts.get(reclaimable, 0)))
