"""At a fixed budget, a chunked prefill's peak memory must not follow the context: python -m benchmarks.chunked_memory

The model is small and random, with a cache of 16 KiB a token. Each figure is the peak of a whole process.
"""

import multiprocessing
import sys
import tempfile

from benchmarks.speed.measures import peak_bytes
from tests.support.models import save_model
from tests.support.runs import Lab, make_row, text

LENGTHS = 8000, 32000
CELLS = "keydiff budget=512 prefill_chunk=512", "adakv_snapkv budget=512 prefill_chunk=512", "keydiff budget=512"
SHAPE = {"num_hidden_layers": 8, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
TOLERATED_GROWTH = 0.1


def peak(cell: str, length: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(save_model(folder, max_position_embeddings=length + 100, **SHAPE))
        lab.one(cell, make_row(text(length), max_new_tokens=2))
        return peak_bytes("cpu")


def main() -> None:
    missed = False
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for cell in sys.argv[1:] or CELLS:
            short, long = (pool.apply(peak, (cell, length)) for length in LENGTHS)
            print(f"{cell:45} {short / 2**20:6.0f} MiB {long / 2**20:6.0f} MiB {long / short - 1:+7.1%}", flush=True)
            missed |= "prefill_chunk" in cell and long > short * (1 + TOLERATED_GROWTH)
    sys.exit(missed)


if __name__ == "__main__":
    main()
