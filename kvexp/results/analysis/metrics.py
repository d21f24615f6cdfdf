"""A run's numbers under the names that MLflow and the runs table share."""

import math
from collections import defaultdict

import numpy as np

from kvexp.results.analysis.intervals import Breakdown, Estimate
from kvexp.results.analysis.naming import metric_part
from kvexp.results.analysis.runs import Analysis
from kvexp.results.analysis.summary import Summary, total_usage
from kvexp.results.store.records import SHARED_PHASES, TOKEN_CLASSES


def scalars(analysis: Analysis) -> dict[str, float]:
    """Empty for an incomplete run: a mean over some of the rows would pass for the real one."""
    summary = analysis.summary
    if summary is None:
        return {}
    metrics = _estimates("score", summary["scores"]) if summary["scores"] else {}
    if summary["majority"]:
        metrics |= _estimates("majority", summary["majority"])
    if summary["nll"]:
        metrics |= _estimates("nll", summary["nll"]) | {"perplexity": math.exp(summary["nll"]["mean"]["value"])}
    metrics["ratio/achieved"] = summary["achieved_ratio"]
    for role, differences in analysis.differences.items():
        metrics |= _estimates(difference_prefix(summary, role), differences)
    for bucket, found in summary["buckets"].items():
        metrics |= _estimate("bucket/" + "/".join(map(metric_part, bucket.split("/"))), found)
    for name, found in summary["fidelity"].items():
        metrics |= _estimate(f"fidelity/{name}", found)
    metrics["guards/floor_activations"] = sum(summary["floors"].values())
    metrics |= {f"floors/{metric_part(name)}": count for name, count in summary["floors"].items()}
    metrics |= keep_rates(summary)
    kept = np.array(summary["kept_per_head"])
    metrics |= {f"budget/{name}_head": float(getattr(kept, name)()) for name in ("mean", "min", "max")}
    metrics["cache/bytes"] = summary["cache_bytes"]
    recorded = {
        "cache/share": summary["cache_share"],
        "cache/peak_bytes": summary["peak_cache_bytes"],
        "tokens/cut_off": summary["cut_off"],
    }
    metrics |= {name: value for name, value in recorded.items() if value is not None}
    metrics["tokens/context"] = summary["context_tokens"]
    metrics["tokens/generated"] = summary["generated_tokens"]
    metrics["rows/truncated"] = summary["truncated_rows"]
    for phase, seconds in summary["seconds"].items():
        metrics[f"seconds/{metric_part(phase)}{'_shared' * (phase in SHARED_PHASES)}"] = seconds
    return metrics


def difference_prefix(summary: Summary, role: str) -> str:
    return f"vs_{role}" if summary["measure"] == "score" else f"{summary['measure']}_vs_{role}"


def task_metrics(analysis: Analysis) -> dict[str, str]:
    """What scores each task. Runs of format 1 did not record it."""
    metrics: dict[str, dict[str, None]] = defaultdict(dict)
    for row in analysis.problems.rows:
        if row.metric:
            metrics[row.task][row.metric] = None
    return {task: ", ".join(names) for task, names in metrics.items()}


def curves(summary: Summary) -> dict[str, dict[int, float]]:
    """Metrics by step: the layer, or for `keep_rate/by_position` the tenth of the context."""
    kept = np.array(summary["kept_per_head"])
    usage = total_usage(summary)
    positions = enumerate(zip(usage["position_kept"], usage["position_tokens"], strict=True))
    return {
        "budget/kept": dict(enumerate(kept.mean(1).tolist())),
        "budget/kept_min_head": dict(enumerate(kept.min(1).tolist())),
        "budget/kept_max_head": dict(enumerate(kept.max(1).tolist())),
        "keep_rate/by_position": {step: float(count / tokens) for step, (count, tokens) in positions if tokens},
    }


def _estimate(name: str, found: Estimate) -> dict[str, float]:
    metrics = {name: found["value"], f"{name}_low": found["low"], f"{name}_high": found["high"]}
    return {key: value for key, value in metrics.items() if value is not None}


def _estimates[E: Estimate](prefix: str, estimates: Breakdown[E]) -> dict[str, float]:
    metrics = _estimate(f"{prefix}/mean", estimates["mean"])
    for task, found in estimates["tasks"].items():
        metrics |= _estimate(f"{prefix}/{metric_part(task)}", found)
    for turn, found in estimates["turns"].items():
        metrics |= _estimate(f"{prefix}_by_turn/{turn.removeprefix('turn ')}", found)
    return metrics


def keep_rates(summary: Summary) -> dict[str, float]:
    usage = total_usage(summary)
    tokens, kept = usage["class_tokens"], usage["class_kept"].mean(0)
    # A mean of task rates, or a counting task's hundreds of occurrences would drown every needle.
    answers = [
        task["answer_kept"] / task["answer_tokens"] for task in summary["usage"].values() if task["answer_tokens"]
    ]
    fractions: dict[str, tuple[float, float]] = {"keep_rate/answer": (sum(answers), len(answers))}
    for i, name in enumerate(TOKEN_CLASSES):
        fractions[f"keep_rate/{name}"] = (kept[i], tokens[i])
        fractions[f"context_share/{name}"] = (tokens[i], tokens.sum())
        fractions[f"budget_share/{name}"] = (kept[i], kept.sum())
    return {name: float(part / whole) for name, (part, whole) in sorted(fractions.items()) if whole}
