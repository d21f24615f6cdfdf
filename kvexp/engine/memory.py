"""How much a device can still hold, and how it is handed out."""

import ctypes
import platform

import psutil
import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_freed_memory() -> None:
    """Left alone, glibc gives each layer's temporaries back to the system, and faulting them in again is slow."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**29)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available  # MPS shares the machine's memory


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's and MPS's allocators raise a plain RuntimeError."""
    plain = isinstance(error, RuntimeError) and any(s in str(error) for s in ("allocate memory", "out of memory"))
    return plain or isinstance(error, MemoryError | torch.OutOfMemoryError)
