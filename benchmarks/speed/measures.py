"""What both sides measure alike."""

import re
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

T = TypeVar("T")


def fastest(work: Callable[[], T], repeats: int) -> tuple[float, T]:
    """The seconds of the fastest call, and what that call returned."""
    timed = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = work()
        timed.append((time.perf_counter() - began, result))
    return min(timed, key=lambda pair: pair[0])


def peak_bytes(device: str) -> int:
    """Of this process alone. On Linux, `ru_maxrss` starts from the parent's."""
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated()
    status = Path("/proc/self/status")
    if status.exists():
        return int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
