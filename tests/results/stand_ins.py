"""Cells, rows and results that need no model."""

import zlib

import numpy as np

from kvexp.results.mlflow.backend import connect
from kvexp.results.store.records import POSITION_BINS, CellRecord, Result, RowRecord, TokenView, Usage

VERSIONS = {"kvexp": "0.1.0", "torch": "2.13.0"}
CLASS_TOKENS = np.array([500, 100, 200, 100, 80, 20])
TOKENS = int(CLASS_TOKENS.sum())


def make_cell(press="kvzip", ratio=0.5, demotion=0.0, model="tiny", options=None, **settings):
    def key(press, ratio, demotion, options):
        return f"{model}/{press}/{ratio}/{demotion}/{options or ''}"

    ratio = 0 if press == "no_press" else ratio
    config = {
        "model": {"name": model, "revision": f"rev-{model}", "dtype": "float32", "device": "cpu"},
        "press": {"scorer": press, "structure_demotion": demotion, "structure_min_repeats": 4, **(options or {})},
        "dataset": {"name": "synthetic", "tasks": None, "limit": None, "fraction": None},
        "ratio": ratio,
        "budget": None,
        "query_aware": False,
        "max_new_tokens": None,
        "seed": 0,
        "output_dir": "outputs",
        "experiment_name": "kvexp",
        "batch_size": None,
    }
    return CellRecord(
        key=key(press, ratio, demotion, options),
        press=press,
        config=config | settings,
        baseline_key=key("no_press", 0, 0.0, None),
        twin_key=key(press, ratio, 0.0, options) if demotion else None,
    )


def make_rows(tasks=("needle", "words"), per_task=3):
    return [
        RowRecord(
            key=f"{task}#{i}",
            index=place * per_task + i,
            task=task,
            context_key=f"context of {task}#{i}",
            question=f"What is the number for key {i}?",
            answers=(str(1000 + i),),
        )
        for place, task in enumerate(tasks)
        for i in range(per_task)
    ]


def make_result(score=100.0, kept=((400, 600), (100, 300), (500, 500)), **fields):
    """Every class and position is kept at its layer's rate, unless `usage` says otherwise."""
    kept = np.asarray(kept)
    rates = kept.mean(1) / TOKENS
    rate = float(rates.mean())
    position_tokens = np.full(POSITION_BINS, TOKENS // POSITION_BINS)
    defaults = {
        "prediction": "The number is 1000.",
        "context_tokens": TOKENS,
        "truncated_tokens": 0,
        "generated_tokens": 7,
        "achieved_ratio": 1 - rate,
        "cache_bytes": int(kept.sum()) * 512,
        "floors": {},
        "made_with": VERSIONS,
        "first_token_logprobs": {5: -0.25, 17: -2.0, 3: -3.5, 99: -4.0, 41: -6.0},
        "seconds": {"prefill": 2.0, "compress": 0.25, "decode": 0.5},
        "usage": Usage(
            class_tokens=CLASS_TOKENS,
            class_kept=rates[:, None] * CLASS_TOKENS,
            position_tokens=position_tokens,
            position_kept=rate * position_tokens,
            answer_tokens=4,
            answer_kept=3.0,
        ),
    }
    return Result(score=score, kept_per_head=kept, **defaults | fields)


def plausible_result(cell, row, shape=(6, 2), view=False):
    """Scores fall as the ratio rises, demotion helps a little, and a row is equally hard for every cell."""
    ratio, demotion = cell.config["ratio"], cell.config["press"]["structure_demotion"]
    difficulty = _uniform(row.key) + 0.2 * (_uniform(cell.key + row.key) - 0.5) * (ratio > 0)
    skill = 0.95 - (0.2 + 0.7 * _uniform(cell.press)) * ratio**2 + 0.1 * (demotion > 0) * ratio
    rng = np.random.default_rng(zlib.crc32(cell.key.encode()))
    spread = min(ratio, 1 - ratio) * rng.uniform(-0.9, 0.9, shape)
    texts = tuple(f" word{i % 9}" if i % 8 else "." for i in range(TOKENS)) if view else ()
    token_view = TokenView(
        texts=texts,
        heads=rng.binomial(shape[0] * shape[1], 1 - ratio, len(texts)),
        demoted=tuple(range(8, len(texts), 8)) if demotion else (),
    )
    return make_result(
        100.0 * (difficulty < skill),
        (TOKENS * (1 - ratio + spread)).astype(int),
        floors={"empty_layer": 1} if ratio > 0.9 and difficulty > 0.8 else {},
        view=token_view if view else None,
    )


def fill(store, cells, rows, result=plausible_result, command="python -m kvexp -m press=..."):
    """Register a grid, store a result for each of its rows that lacks one, and return its id."""
    grid_id = store.add_grid(command, [(cell, rows) for cell in cells], VERSIONS)
    for cell in cells:
        _, finished = store.stored(cell.key, rows)
        store.put((cell.key, row, result(cell, row)) for row, done in zip(rows, finished, strict=True) if not done)
    return grid_id


def _uniform(text):
    return (zlib.crc32(text.encode()) * 2654435761 % 2**32) / 2**32


def scored(scores):
    """A `result` for `fill` that takes each row's score from `scores[cell.key]`."""
    return lambda cell, row: make_result(scores[cell.key][row.index])


def logged_runs(output_dir):
    """The client, and every run that MLflow holds, deleted ones included, oldest first."""
    with connect(output_dir) as client:
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
        return client, client.search_runs(experiments, run_view_type=3, order_by=["start_time ASC"])
