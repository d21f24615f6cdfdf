"""Memory must grow linearly with the context, under every press: python -m benchmarks.long_context

The model is small and random, so that anything quadratic would dwarf it: one head's attention matrix on 32,000 tokens
takes 3.8 GiB.
"""

import multiprocessing
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.measures import peak_bytes
from tests.support.checkpoints import overrides, save_checkpoints
from tests.support.models import save_model
from tests.support.runs import PRESETS, Lab, make_row, text

LENGTHS = 8000, 16000, 32000
# Times linear growth; quadratic growth would give 4. oneDNN's kernels and malloc's slack come in steps.
TOLERATED = 2


def added_bytes(length: int) -> int:
    """What one context adds to the peak of a process that has run every press on a short one."""
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(save_model(Path(folder, "tiny"), max_position_embeddings=2 * length + 100))
        needs = overrides(save_checkpoints(Path(folder, "checkpoints")))
        needs["attention_matching"] = "budget=600"  # its least squares are quadratic in the keys that it keeps
        specs = [f"{press} {needs[press]}" for press in PRESETS]
        lab.grid(specs, [make_row(text(100), max_new_tokens=2)])
        before = peak_bytes("cpu")
        lab.grid(specs, [make_row(text(length), max_new_tokens=2)])
        return peak_bytes("cpu") - before


def main() -> None:
    per_token = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for length, added in zip(LENGTHS, pool.imap(added_bytes, LENGTHS), strict=True):
            per_token.append(added / length)
            print(f"{length:>6} tokens  {added / 2**20:6.0f} MiB  {per_token[-1] / 2**10:5.1f} KiB a token", flush=True)
    sys.exit(per_token[-1] > TOLERATED * per_token[0])


if __name__ == "__main__":
    main()
