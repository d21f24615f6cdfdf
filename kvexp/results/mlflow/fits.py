"""One MLflow run for each fit, with its loss curves, in an experiment beside that of the grids."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvexp.results.mlflow.backend import publishing_lock
from kvexp.results.mlflow.tracking import experiment_named, logging_to

FIT_TAG = "kvexp.fit"


def log_fit(
    output_dir: Path,
    experiment_name: str,
    key: str,
    settings: Mapping[str, Any],
    curves: Mapping[str, Sequence[tuple[int, float]]],
    checkpoint: Path,
    finished: bool,
) -> None:
    """Log the points, each a step and a value, that MLflow lacks."""
    output_dir = output_dir.expanduser().resolve()
    consequence = "The curves reach MLflow when the command is repeated."
    with publishing_lock(output_dir), logging_to(output_dir, consequence) as client:
        from mlflow.entities import Metric, Param

        experiment = experiment_named(client, f"{experiment_name} fits", output_dir, view=False).experiment_id
        found = client.search_runs([experiment], f"tags.`{FIT_TAG}` = '{key}'", max_results=1)
        name = f"{settings['press']} {settings['model.name']}"
        run = (found[0] if found else client.create_run(experiment, run_name=name, tags={FIT_TAG: key})).info.run_id
        now, metrics = int(time.time() * 1000), []
        for curve, points in curves.items():
            logged = {metric.step for metric in client.get_metric_history(run, curve)}
            metrics += [Metric(curve, value, now, step) for step, value in points if step not in logged]
        known = found[0].data.params if found else {}
        client.log_batch(run, metrics, [Param(key, str(value)) for key, value in settings.items() if key not in known])
        client.set_tag(run, "checkpoint", str(checkpoint.resolve()))
        if finished:
            client.set_terminated(run)
