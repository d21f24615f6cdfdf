"""Store, resume and log a leaderboard-sized grid: the real store and MLflow, with stand-in answers.

python benchmarks/store.py [--cells 60] [--rows 6500]
"""

import argparse
import hashlib
import os
import resource
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice, product
from pathlib import Path

import numpy as np

from kvexp.results.publish import publish
from kvexp.results.store.records import POSITION_BINS, TOKEN_CLASSES, CellRecord, Result, RowRecord, TokenView, Usage
from kvexp.results.store.store import Store

LAYERS, KV_HEADS, TOKENS = 36, 8, 4096  # Qwen3-8B on RULER 4096
TASKS = 13
ROWS_PER_PUT = 4
VIEWED_ROWS = 48
PRESSES = ("kvzip", "kvzip_plus", "snapkv", "adakv_snapkv", "tova", "knorm", "keydiff", "expected_attention")


def sha(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def make_cells(count: int) -> list[CellRecord]:
    points = [("no_press", 0.0, 0.0), *product(PRESSES, (0.25, 0.5, 0.75, 0.875), (0.0, 0.25))]
    return [
        CellRecord(
            key=sha(press, ratio, demotion),
            press=press,
            config={
                "model": {"name": "Qwen/Qwen3-8B"},
                "dataset": {"name": "ruler", "length": TOKENS},
                "press": {"structure_demotion": demotion},
                "ratio": ratio,
                "experiment_name": "kvexp",
            },
            baseline_key=sha(*points[0]),
            twin_key=sha(press, ratio, 0.0) if demotion else None,
        )
        for press, ratio, demotion in islice(points, count)
    ]


def make_rows(count: int) -> list[RowRecord]:
    return [
        RowRecord(
            key=sha("row", i),
            index=i,
            task=f"task_{i * TASKS // count}",
            context_key=sha("context", i),
            question=f"What is the special magic number for key {i} mentioned in the provided text?",
            answers=(str(1_000_000 + i),),
        )
        for i in range(count)
    ]


def make_results(cell: CellRecord, rng: np.random.Generator) -> list[Result]:
    """A pool to draw from, so that the clock measures the store and not the making of stand-ins."""
    rate = 1 - cell.config["ratio"]
    class_tokens = rng.multinomial(TOKENS, np.full(len(TOKEN_CLASSES), 1 / len(TOKEN_CLASSES)))
    position_tokens = np.full(POSITION_BINS, TOKENS // POSITION_BINS)
    return [
        Result(
            prediction=f" {rng.integers(10**6, 10**7)}. That is the number which the text gives for this key.",
            score=100 * rng.binomial(4, 0.4 + 0.55 * rate) / 4,
            context_tokens=TOKENS,
            truncated_tokens=0,
            generated_tokens=20,
            kept_per_head=rng.binomial(TOKENS, rate, (LAYERS, KV_HEADS)),
            achieved_ratio=1 - rate,
            cache_bytes=int(rate * TOKENS * LAYERS * KV_HEADS * 512),
            floors={},
            first_token_logprobs={int(token): -rng.exponential() for token in rng.integers(150_000, size=5)},
            seconds={phase: rng.random() for phase in ("prefill", "replay", "compress", "question", "decode")},
            usage=Usage(
                class_tokens=class_tokens,
                class_kept=rate * class_tokens * rng.uniform(0.8, 1, (LAYERS, 1)),
                position_tokens=position_tokens,
                position_kept=rate * position_tokens,
                answer_tokens=7,
                answer_kept=7 * rate,
            ),
        )
        for _ in range(50)
    ]


def compute(store: Store, cells: list[CellRecord], rows: list[RowRecord], stop: int) -> str:
    """What the runner does: register the grid, ask what is finished, and store the rest a few rows at a time."""
    rng = np.random.default_rng(stop)
    grid_id = store.add_grid("benchmarks/store.py", [(cell, rows) for cell in cells], {})
    finished = np.all([store.stored(cell.key, rows)[1] for cell in cells], axis=0)
    pending = [row for row in rows[:stop] if not finished[row.index]]
    pools = [make_results(cell, rng) for cell in cells] if pending else []
    view = TokenView(texts=(" word",) * TOKENS, heads=rng.integers(LAYERS * KV_HEADS, size=TOKENS), demoted=())
    for start in range(0, len(pending), ROWS_PER_PUT):
        store.put(
            (cell.key, row, replace(pool[pick], view=view) if row.index < VIEWED_ROWS else pool[pick])
            for row in pending[start : start + ROWS_PER_PUT]
            for cell, pool, pick in zip(cells, pools, rng.integers(50, size=len(cells)), strict=True)
        )
    return grid_id


@contextmanager
def timed(label: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{label:<36}{time.perf_counter() - start:7.1f} s   peak memory so far {peak:5.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=60, help="at most 65")
    parser.add_argument("--rows", type=int, default=6500)
    arguments = parser.parse_args()
    os.environ.pop("MLFLOW_TRACKING_URI", None)  # stand-in answers must not reach a real server
    cells, rows = make_cells(arguments.cells), make_rows(arguments.rows)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with timed(f"total, {len(cells)} cells of {len(rows)} rows"):
            with timed("store the first half"), Store(folder) as store:
                compute(store, cells, rows, len(rows) // 2)
            with timed("resume and store the rest"), Store(folder) as store:
                grid_id = compute(store, cells, rows, len(rows))
            with timed("intervals, report and MLflow"), Store(folder) as store:
                published = publish(store, grid_id)
            with timed("repeat the finished grid"), Store(folder) as store:
                publish(store, compute(store, cells, rows, len(rows)))
        if published.problem or set(published.table["status"]) != {"complete"}:
            raise SystemExit(published.problem or "Some runs are not complete.")
        for part in ("results.db", "mlflow.db", "artifacts", "reports"):
            size = sum(file.stat().st_size for file in [folder / part, *(folder / part).rglob("*")])
            print(f"{part:<36}{size / 2**20:7.0f} MiB")


if __name__ == "__main__":
    main()
