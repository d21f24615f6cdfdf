"""What MLflow's runs table opens with. Left alone, it shows no score and cuts the names short."""

import json
from collections.abc import Sequence
from colorsys import hls_to_rgb
from typing import Any

VIEW_KEY = "kvexp"
VIEW_TAG = f"mlflow.sharedViewState.{VIEW_KEY}"
# For someone else's server, whose page kvexp cannot prepare.
KEEP_THE_VIEW = 'Click "Override saved view" there to keep its columns, and "Model training" if you land in GenAI.'
_NAME = "attributes.`Run Name`"
_METRICS = (
    "score/mean",
    "score/mean_low",
    "score/mean_high",
    "ratio/achieved",
    "vs_baseline/mean",
    "vs_reference/mean",
    "vs_twin/mean",
    "cache/share",
    "fidelity/kl",
    "guards/floor_activations",
)
# MLflow keeps a reader's mode and columns in the browser alone. These are written where the reader has chosen none.
_SEED = """
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";
for (const id of %s) {
  const key = `MLflowLocalStorage-1.1-ExperimentPage-["${id}"]-ReactComponentState`;
  const state = JSON.parse(localStorage[key] ?? "{}");
  if (!state.selectedColumns?.some(column => column.startsWith("metrics.")))
    localStorage[key] = JSON.stringify({...state, ...%s});
}
"""


def saved_view() -> str:
    return json.dumps({"name": "Scores by grid", "createdAt": 0, "state": json.dumps(_state())})


def browser_defaults(experiment_ids: Sequence[str]) -> str:
    """JavaScript that makes the saved view the reader's own, which outlasts Back and a reload."""
    return _SEED % (json.dumps([int(number) for number in experiment_ids]), json.dumps(_state()))


def run_colour(place: int) -> str:
    """Hues a golden angle apart, in three shades. MLflow's own follow from a run's id, and often repeat."""
    lightness = (0.42, 0.6, 0.28)[place // 8 % 3]
    return "#" + bytes(round(255 * part) for part in hls_to_rgb(place * 0.381966 % 1, lightness, 0.7)).hex()


def runs_page(base: str, experiment_id: str, shared_view: bool = True) -> str:
    query = "workflowType=machine_learning" + f"&viewStateShareKey={VIEW_KEY}" * shared_view
    return f"{base.rstrip('/')}/#/experiments/{experiment_id}/runs?{query}"


def artifact_page(experiment_id: str, run_id: str, name: str) -> str:
    return f"#/experiments/{experiment_id}/runs/{run_id}/artifacts/{name}"


def _state() -> dict[str, Any]:
    columns = ["params.`press`", "params.`ratio`", *(f"metrics.`{name}`" for name in _METRICS)]
    columns += ["tags.`metric`", "tags.`kvexp.run`"]
    return {
        "selectedColumns": columns,
        "columnOrder": [_NAME, *columns],
        "columnWidths": dict.fromkeys(columns, 125) | {_NAME: 330, "params.`ratio`": 80},
        "groupBy": {
            "aggregateFunction": "max",
            "groupByKeys": [{"mode": "tag", "groupByData": tag} for tag in ("grid", "data")],
        },
        "useGroupedValuesInCharts": False,  # one curve for each run, not one for each grid
    }
