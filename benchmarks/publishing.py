"""What the report and MLflow cost for grids of several sizes, on stand-in results of two rows.

python -m benchmarks.publishing 25 100 500
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from kvexp.results.publish import publish
from kvexp.results.store.store import Store
from tests.results.stand_ins import fill, make_cell, make_rows, plausible_result

SHAPE = 30, 3  # SmolLM2-135M's layers and KV heads
PRESSES = "knorm", "snapkv", "tova", "keydiff", "kvzip"


def cost(n_cells: int) -> tuple[float, float]:
    """CPU seconds, and megabytes in the output folder."""
    cells = [make_cell(PRESSES[place % 5], (place + 1) / (n_cells + 1)) for place in range(n_cells)]
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder)) as store:
        grid_id = fill(store, cells, make_rows(["needle"], 2), partial(plausible_result, shape=SHAPE, view=True))
        start = time.process_time()
        if problem := publish(store, grid_id).problem:
            sys.exit(problem)
        seconds = time.process_time() - start
        return seconds, sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()) / 1e6


if __name__ == "__main__":
    cost(1)  # imports, and MLflow's migrations
    for n_cells in map(int, sys.argv[1:] or (25, 100, 500)):
        print("{} cells: {:.1f} CPU seconds, {:.1f} MB".format(n_cells, *cost(n_cells)))
