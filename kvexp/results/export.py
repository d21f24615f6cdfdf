"""A stored run in the layout that kvpress 0.5.5's `evaluation/evaluate.py` writes and its leaderboard reads."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd
import yaml

from kvexp.errors import KvexpError
from kvexp.results.store.database import writing_to
from kvexp.results.store.records import RowRecord
from kvexp.results.store.store import Run, Store

_DATASET_NAMES = {"longbench_e": "longbench-e", "longbench_v2": "longbench-v2"}
# kvpress evaluates these one subset at a time, so each task becomes a folder.
_FOLDER_PER_TASK = ("longbench", "longbench_e", "infinitebench", "loogle")
_ONE_ANSWER = ("longbench_v2", "loogle", "aime25", "math500")


class _Line(NamedTuple):
    row: RowRecord
    prediction: str
    score: float | None
    achieved_ratio: float
    nll: float | None


def export(store: Store, run_id: str, destination: Path) -> list[Path]:
    """Write `predictions.csv`, `metrics.json`, `config.yaml` and any `source/`; return their folders."""
    run = store.run(run_id)
    if not (progress := store.progress(run)).complete:
        raise KvexpError(f"Run {run.id} is not complete, so it cannot be exported. {progress.message}.")
    dataset = run.cell.config["dataset"]
    subsets: dict[str | None, list[_Line]] = defaultdict(list)
    for row, result in store.results(run.cell.key, run.in_dataset_order):
        line = _Line(row, result.prediction, result.score, result.achieved_ratio, result.nll)
        subsets[_subset(dataset, row)].append(line)
    folders = []
    for subset, lines in subsets.items():
        config = _config(run, subset, lines) | {"device": ", ".join(progress.devices)}
        files = {
            # Unchanged, as it is for rescoring. With CRLF line ends, a lone carriage return gets quoted too.
            "predictions.csv": _predictions(run, lines).to_csv(index=False, lineterminator="\r\n"),
            "metrics.json": json.dumps(_metrics(dataset, lines), indent=4),
            "config.yaml": yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
        }
        with writing_to(destination):
            folder = _folder(destination, config)
            folder.mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (folder / name).write_text(text, encoding="utf-8", newline="")
            store.write_source(run, folder / "source")
        folders.append(folder)
    return folders


def _subset(dataset: dict[str, Any], row: RowRecord) -> str | None:
    if dataset["name"] in _FOLDER_PER_TASK:
        return row.task
    if dataset["name"] == "longbench_v2":
        return "0shot"
    return str(dataset["length"]) if dataset.get("length") else None


def _config(run: Run, subset: str | None, lines: Sequence[_Line]) -> dict[str, Any]:
    config = run.cell.config
    name, ratio = config["dataset"]["name"], config["ratio"]
    if name == "longbench" and subset and subset.endswith("_e"):
        name = "longbench_e"
    options = config["press"] | _beyond_kvpress(config)
    return {
        "dataset": _DATASET_NAMES.get(name, name),
        "data_dir": subset,
        "model": config["model"]["name"],
        "press_name": run.cell.press,
        "compression_ratio": fmean(line.achieved_ratio for line in lines) if ratio is None else float(ratio),
        "key_channel_compression_ratio": config["press"].get("key_channel_compression_ratio"),
        "threshold": config["press"].get("threshold"),
        "fraction": config["dataset"].get("fraction") or 1.0,
        "max_new_tokens": config.get("max_new_tokens"),
        "max_context_length": config.get("max_context_tokens"),
        "query_aware": config.get("query_aware", False),
        "press_init_command": f"{run.cell.press}({', '.join(f'{k}={v!r}' for k, v in options.items())})",
        "seed": config.get("seed"),
        "kvexp": {"run": run.id, "rows": len(lines), "config": config},
    }


def _beyond_kvpress(config: dict[str, Any]) -> dict[str, Any]:
    """Settings without which a run would pass for one of kvpress's."""
    found = {name: config.get(name) for name in ("prefill_chunk", "thinking")}
    found |= {
        "quant": config.get("quant", {}).get("name"),
        "temperature": config.get("sampling", {}).get("temperature"),
    }
    return {name: value for name, value in found.items() if value and value != "none"}


def _folder(destination: Path, config: dict[str, Any]) -> Path:
    """kvpress's name, which leaves out most options: a second run of that name gains its id."""
    parts = [config["dataset"], config["data_dir"], config["model"], config["press_name"]]
    parts += [
        f"{config['compression_ratio' if config['threshold'] is None else 'threshold']:.2f}",
        config["fraction"] < 1 and f"fraction{config['fraction']:.3f}",
        config["max_context_length"] and f"max_context{config['max_context_length']}",
        config["query_aware"] and "query_aware",
        *(f"{name}_{value}" for name, value in _beyond_kvpress(config["kvexp"]["config"]).items()),
    ]
    name, run = "__".join(filter(None, parts)).replace("/", "--"), config["kvexp"]["run"]
    earlier = destination / name / "config.yaml"
    taken = earlier.exists() and run not in earlier.read_text(encoding="utf-8")
    return destination / (f"{name}__{run}" if taken else name)


def _predictions(run: Run, lines: Sequence[_Line]) -> pd.DataFrame:
    name, ratio = run.cell.config["dataset"]["name"], run.cell.config["ratio"]
    answer_column = "answers" if name in ("longbench", "longbench_e") else "answer"
    table = pd.DataFrame(
        {
            "task": row.task,
            "question": row.question,
            answer_column: row.answers[0] if name in _ONE_ANSWER and row.answers else str(list(row.answers)),
            "predicted_answer": prediction,
            "compression_ratio": achieved if ratio is None else float(ratio),
            "score": score,
            "row": row.index,
            "turn": row.turn,
            "sample": row.sample,
            "nll": nll,
        }
        for row, prediction, score, achieved, nll in lines
    )
    return table.drop(columns=[name for name in ("turn", "sample", "nll") if not table[name].any()])


def _metrics(dataset: dict[str, Any], lines: Sequence[_Line]) -> Any:
    """Each benchmark has a shape and a scale of its own there."""
    tasks, buckets, fed = defaultdict(list), defaultdict(list), defaultdict(list)
    for line in lines:
        if line.nll is not None:
            fed[line.row.task].append(line.nll)
        if line.score is not None:
            tasks[line.row.task].append(line.score)
            for bucket in line.row.buckets:
                buckets[bucket.rpartition("/")[2].replace("-plus", "+")].append(line.score)
    scores = [score for found in tasks.values() for score in found]
    match dataset["name"] if scores and dataset.get("metric", "auto") == "auto" else None:
        case "ruler" | "synthetic":
            return {task: {"string_match": round(fmean(tasks[task]), 2)} for task in sorted(tasks)}
        case "longbench" | "longbench_e":
            by_length = {name: round(fmean(buckets[name]), 2) for name in sorted(buckets)}
            return by_length if buckets else round(fmean(scores), 2)
        case "longbench_v2":
            return {name: fmean(found) / 100 for name, found in {"average": scores, **buckets}.items()}
        case "infinitebench":
            return fmean(scores) / 100
        case "loogle" if "shortdep_cloze" not in tasks:
            return {task: {"rouge-l": fmean(found) / 100} for task, found in tasks.items()}
        case "aime25" | "math500":
            correct, answered = round(sum(scores) / 100), sum("boxed{" in line.prediction for line in lines)
            return {"correct": correct, "answered": answered, "accuracy": correct / len(scores), "total": len(scores)}
        case _:
            scored = {task: {"score": round(fmean(tasks[task]), 2)} for task in sorted(tasks)}
            return scored | {task: scored.get(task, {}) | {"nll": fmean(fed[task])} for task in sorted(fed)}
