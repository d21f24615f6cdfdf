"""Does kvpress load what `fit` writes, and give kvexp's answers with it?

    python -m benchmarks.fitted .venv-kvpress/bin/python CHECKPOINTS

CHECKPOINTS holds a folder for each press, fitted for the default model, as `python -m kvexp fit -m` writes them.
"""

import argparse
import tempfile
from dataclasses import asdict
from pathlib import Path

import kvexp
from benchmarks.speed.__main__ import run_side
from kvexp.cli.sweep import compose_grid
from kvexp.data.load import load_rows
from kvexp.models.source import Source
from tests.support.checkpoints import PUBLISHED

CELLS = {  # by checkpoint: kvexp's cell, and kvpress's
    "fastkvzip": ("press=fastkvzip ratio=0.75", "FastKVzipPress(0.75)"),
    "kvzap_linear": ("press=kvzap_linear", "DMSPress(KVzapPress(model_type='linear'), -4.0, 128)"),
    "kvzap_mlp": ("press=kvzap_mlp_layer ratio=0.75", "AdaKVPress(KVzapPress(0.75))"),
    "restorekv": ("press=restorekv ratio=0.9", "RestoreKVPress(0.9)"),
    "restorekv_plus": ("press=restorekv_plus ratio=0.9", "RestoreKVPress(0.9, kvzip_plus_normalization=True)"),
}
DATASET = ["dataset.length=512", "dataset.limit=1", "model.device=cpu"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path)
    parser.add_argument("checkpoints", type=lambda path: Path(path).resolve())
    options = parser.parse_args()
    [settings] = compose_grid(DATASET, [], multirun=False)
    model, source = settings.model.name, Source(settings.model, "cpu")
    rows = load_rows(settings.dataset, seed=0, count_tokens=lambda text: len(source.prompter.encode(text)))
    found = [press for press in CELLS if (options.checkpoints / press).is_dir()]
    job = {"model": model, "is_random": False, "device": "cpu", "dtype": "float32", "repeats": 1}
    job |= {"contexts": [[asdict(row)] for row in rows], "warm_up": asdict(rows[0]) | {"context": "a"}}
    with tempfile.TemporaryDirectory() as folder:
        for press in found:
            published = Path(folder, PUBLISHED[press].replace("tiny", Path(model).name))
            published.parent.mkdir(exist_ok=True)
            published.symlink_to(options.checkpoints / press)
        peer = run_side(options.peer, "peer", job | {"kvpress": [CELLS[press][1] for press in found]}, Path(folder))
        for press, theirs in zip(found, peer["answers"], strict=True):
            places = f"press.checkpoint={options.checkpoints / press}", f"output_dir={folder}/outputs"
            [run] = kvexp.run(*CELLS[press][0].split(), *DATASET, *places)["run"]
            ours = kvexp.load_predictions(run, f"{folder}/outputs")["prediction"]
            differing = [pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]]
            print(f"{press}: {len(ours) - len(differing)} of {len(ours)} answers are identical", *differing, sep="\n  ")


if __name__ == "__main__":
    main()
