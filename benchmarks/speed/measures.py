"""What both sides measure alike."""

import re
import resource
from pathlib import Path

import torch


def peak_bytes(device: str) -> int:
    """Of this process alone. On Linux, `ru_maxrss` starts from the parent's."""
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated()
    status = Path("/proc/self/status")
    if status.exists():
        return int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
