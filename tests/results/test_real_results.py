"""The engine's own results, on a tiny model, through the store into MLflow and the report."""

import base64
import json
import re
import zlib

import numpy as np
import pandas as pd
import pytest

import kvexp
from tests.results.stand_ins import logged_runs

CONTEXT = "<b>The code</b> is 4821. 密码是四八二一。 Keep it, hide it, and tell nobody, not even <script>me</script>."
TASKS = ["mean", "a/b (x=1)"]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("real")
    rows = [{"context": CONTEXT, "question": f"{task}?", "answer": ["=4821", "4821"], "task": task} for task in TASKS]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    kvexp.run(
        *("press=no_press,knorm,decoding_knorm", "ratio=0.999", "budget=null,8", "fidelity=true", "max_new_tokens=3"),
        *(f"model.name={tiny_folder}", "dataset=file", f"dataset.path={folder / 'rows.jsonl'}", f"output_dir={folder}"),
    )
    return folder


@pytest.fixture(scope="module")
def metrics(outputs):
    return {run.info.run_name: run.data.metrics for run in logged_runs(outputs)[1]}


def test_each_way_of_setting_the_amount_names_its_run(metrics):
    assert list(metrics) == ["no_press", "knorm ratio=0.999", "knorm budget=8", "decoding_knorm target_size=2048"]


def test_the_logged_numbers_agree_with_each_other(metrics):
    whole, floored, eight = metrics["no_press"], metrics["knorm ratio=0.999"], metrics["knorm budget=8"]
    tokens = whole["tokens/context"]
    assert (whole["budget/kept"], floored["budget/kept"], eight["budget/kept"]) == (tokens, 1, 8)
    assert eight["ratio/achieved"] == pytest.approx(1 - 8 / tokens)
    assert eight["cache/bytes"] == pytest.approx(whole["cache/bytes"] * 8 / tokens)
    shares = {name.split("/")[1]: share for name, share in eight.items() if name.startswith("context_share/")}
    kept = sum(share * eight.get(f"keep_rate/{name}", 0) for name, share in shares.items())
    assert kept == pytest.approx(8 / tokens)
    assert (whole["fidelity/kl"], whole["fidelity/top1"], whole["keep_rate/answer"]) == pytest.approx((0, 1, 1))
    assert floored["fidelity/kl"] > 0
    assert floored["guards/floor_activations"] > eight["guards/floor_activations"] == 0
    assert {"seconds/prefill_shared", "seconds/compress", "seconds/question", "seconds/fidelity"} <= eight.keys()


def test_awkward_text_stays_text(outputs):
    [report] = outputs.glob("reports/*/report.html")
    page = report.read_text(encoding="utf-8")
    view = json.loads(zlib.decompress(base64.b64decode(re.search('id="view-0".*?>(.*?)<', page)[1])))
    assert CONTEXT in "".join(view["texts"][0])
    assert "<b>The code" not in page
    scores = pd.read_csv(report.with_name("tables") / "scores.csv").query("name == 'no_press'")
    np.testing.assert_equal(list(scores["task"]), [np.nan, *TASKS])
    assert scores["metric"].is_unique
