"""The saved view that MLflow's runs table opens with. Left alone, it shows no score and cuts the names short."""

import json
from colorsys import hls_to_rgb

VIEW_KEY = "kvexp"
VIEW_TAG = f"mlflow.sharedViewState.{VIEW_KEY}"
_NAME = "attributes.`Run Name`"
_METRICS = (
    "score/mean",
    "score/mean_low",
    "score/mean_high",
    "ratio/achieved",
    "vs_baseline/mean",
    "vs_twin/mean",
    "fidelity/kl",
    "guards/floor_activations",
)


def saved_view() -> str:
    columns = [*(f"metrics.`{name}`" for name in _METRICS), "tags.`kvexp.run`"]
    groups = [{"mode": "tag", "groupByData": tag} for tag in ("grid", "data")]
    state = {
        "selectedColumns": columns,
        "columnOrder": [_NAME, *columns],
        "columnWidths": dict.fromkeys(columns, 125) | {_NAME: 330},
        "groupBy": {"aggregateFunction": "max", "groupByKeys": groups},
        "useGroupedValuesInCharts": False,  # one curve for each run, not one for each grid
    }
    return json.dumps({"name": "Scores by grid", "createdAt": 0, "state": json.dumps(state)})


def run_colour(place: int) -> str:
    """Hues a golden angle apart. MLflow's own follow from a run's id, and often repeat within a grid."""
    return "#" + bytes(round(255 * part) for part in hls_to_rgb(place * 0.382 % 1, 0.42, 0.7)).hex()


def runs_page(base: str, experiment_id: str) -> str:
    query = f"workflowType=machine_learning&viewStateShareKey={VIEW_KEY}"
    return f"{base.rstrip('/')}/#/experiments/{experiment_id}/runs?{query}"
