"""Time and memory of `dataset=file` at two sizes, in every format: python benchmarks/loading.py

Each measurement is a fresh process that loads the file and then reads every row's key, as a run does.
"""

import argparse
import csv
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

from kvexp.data.load import load_rows
from kvexp.data.settings import parse_dataset


def records(rows: int, characters: int) -> Iterator[dict[str, str]]:
    for n in range(rows):
        context = (f'Entry {n} says, "all is well".\n' * characters)[:characters]
        yield {"context": context, "question": f"Entry {n}?", "answer": f"{n:05}", "task": f"task_{n % 13}"}


def write(path: Path, rows: int, characters: int) -> None:
    source = records(rows, characters)
    if path.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        schema = pyarrow.Table.from_pylist(list(records(1, 1))).schema
        with pyarrow.parquet.ParquetWriter(path, schema) as parquet:
            while batch := list(islice(source, 1000)):
                parquet.write_table(pyarrow.Table.from_pylist(batch))
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            table = csv.DictWriter(file, ["context", "question", "answer", "task"])
            table.writeheader()
            table.writerows(source)
        elif path.suffix == ".json":
            json.dump(list(source), file)
        else:
            file.writelines(json.dumps(record) + "\n" for record in source)


def measure(path: Path) -> tuple[int, float, float]:
    """Distinct rows, processor seconds and peak megabytes."""
    if path.suffix == ".parquet":
        import pyarrow.parquet  # noqa: F401 (start-up is left out)
    start = time.process_time()
    rows = load_rows(parse_dataset({"name": "file", "path": str(path)}), seed=0, count_tokens=len)
    keys = {row.key for row in rows}
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return len(keys), seconds, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=6500, help="the smaller size; the larger is ten times as many")
    parser.add_argument("--characters", type=int, default=2000, help="per context")
    options = parser.parse_args()
    print(f"{'format':8} {'rows':>7} {'seconds':>8} {'peak MB':>8}")
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        for suffix in ("jsonl", "csv", "parquet", "json"):
            for size in (options.rows, 10 * options.rows):
                path = Path(folder, f"rows.{suffix}")
                fresh.submit(write, path, size, options.characters).result()
                rows, seconds, peak = fresh.submit(measure, path).result()
                print(f"{suffix:8} {rows:7} {seconds:8.2f} {peak:8.0f}", flush=True)
                path.unlink()


if __name__ == "__main__":
    main()
