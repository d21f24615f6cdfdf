"""How much a device can still hold."""

import psutil
import torch


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available  # MPS shares the machine's memory


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's and MPS's allocators raise a plain RuntimeError."""
    plain = isinstance(error, RuntimeError) and any(s in str(error) for s in ("allocate memory", "out of memory"))
    return plain or isinstance(error, MemoryError | torch.OutOfMemoryError)
