"""What made an answer: asked of the process that computes it, which may not be the driver's."""

import platform
from functools import cache
from importlib.metadata import version

import torch

from kvexp import __version__


@cache
def made_with(device: torch.device) -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "transformers", "tokenizers")}
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return {
        "kvexp": __version__,
        "python": platform.python_version(),
        **libraries,
        "device": f"{device.type} ({hardware})",
    }
