"""What both sides measure alike."""

import re
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def fastest[T](work: Callable[[], T], repeats: int) -> tuple[float, T]:
    """The seconds of the fastest call, and what that call returned."""
    timed = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = work()
        timed.append((time.perf_counter() - began, result))
    return min(timed, key=lambda pair: pair[0])


def random_network(folder: str, device: str, dtype: str, **options: Any) -> Any:
    """Of the folder's shape, and the same under every version of transformers."""
    config, generator = AutoConfig.from_pretrained(folder), torch.Generator(device).manual_seed(0)
    with torch.device(device):
        network = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype), **options)
    for _, weight in sorted(network.named_parameters(), key=lambda named: named[0]):
        if weight.ndim > 1:
            weight.data.normal_(std=config.initializer_range, generator=generator)
    return network.eval()


def peak_bytes(device: str) -> int:
    """Of this process alone. On Linux, `ru_maxrss` starts from the parent's."""
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated()
    status = Path("/proc/self/status")
    if status.exists():
        return int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
