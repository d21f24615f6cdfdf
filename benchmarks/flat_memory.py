"""Peak memory of the real command at 50 and at 500 rows: python benchmarks/flat_memory.py [key=value ...]

The model is tiny and random unless `model.name` is given, so that its weights hide no growth.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GRID = ["-m", "press=no_press,knorm,snapkv", "ratio=0.5,0.9", "dataset.tasks=niah_single_1", "max_new_tokens=4"]
TOLERATED_GROWTH = 0.05
SAVE_MODEL = "import sys; from tests.support.models import save_model; save_model(sys.argv[1])"


def peak_megabytes(arguments: list[str]) -> float:
    process = subprocess.Popen([sys.executable, "-m", "kvexp", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the command failed")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[50, 500])
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        # Not in this process, whose own peak a child would inherit.
        subprocess.run([sys.executable, "-c", SAVE_MODEL, f"{folder}/model"], cwd=Path(__file__).parents[1], check=True)
        for rows in options.rows:
            began = time.perf_counter()
            sized = [f"model.name={folder}/model", f"dataset.limit={rows}", f"output_dir={folder}/{rows}"]
            peaks.append(peak_megabytes([*GRID, *sized, *options.overrides]))
            print(f"{rows:>6} rows  {peaks[-1]:7.0f} MB  {time.perf_counter() - began:6.1f} s", flush=True)
    growth = peaks[-1] / peaks[0] - 1
    print(f"growth {growth:+.1%}")
    sys.exit(growth > TOLERATED_GROWTH)


if __name__ == "__main__":
    main()
