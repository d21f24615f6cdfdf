"""glibc's allocator, which holds a CPU's tensors."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_freed_memory() -> None:
    """Left alone, glibc gives each layer's temporaries back to the system, and faulting them in again is slow."""
    if glibc := _glibc():
        glibc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        glibc.mallopt(_M_TRIM_THRESHOLD, 2**29)


def return_freed_memory() -> None:
    """glibc keeps the gaps that repacked caches leave in its heap, which come to most of their size."""
    if glibc := _glibc():
        glibc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
