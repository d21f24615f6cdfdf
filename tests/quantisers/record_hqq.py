"""Records hqq's codes, which kvexp does not depend on.

DISABLE_CUDA=1 pip install --no-deps --target hqq-only hqq termcolor einops
PYTHONPATH=hqq-only python -m tests.quantisers.record_hqq
"""

import json
from importlib.metadata import version
from pathlib import Path

import torch

from tests.support.models import drawn

PATH = Path(__file__).with_name("hqq.json")


def sample():
    """`[token, channel]`, with outlying channels. In bfloat16, many elements lie halfway between two codes."""
    return (drawn(0, "pairs", (32, 32)) * drawn(0, "sizes", (32,)).exp() + drawn(0, "means", (32,))).bfloat16().float()


if __name__ == "__main__":
    from hqq.core.quantize import Quantizer

    recorded = {"hqq": version("hqq")}
    for bits in (2, 3, 4, 8):
        for name, x in ("by token", sample()), ("by channel", sample().T):
            codes, _ = Quantizer.quantize(x, bits, group_size=32, optimize=False, axis=1, bitpack=False, device="cpu")
            recorded[f"{bits} bits, {name}"] = codes.to(torch.uint8).contiguous().numpy().tobytes().hex()
    PATH.write_text(json.dumps(recorded, indent=1) + "\n")
