import pytest

import kvexp
from kvexp.errors import KvexpError


def test_run_and_load(job, no_mlflow):
    table = job.run("press=no_press,knorm")
    assert list(table["name"]) == ["no_press", "knorm ratio=0.25", "knorm ratio=0.5"]
    assert list(table["ratio/achieved"]) == pytest.approx([0, 0.25, 0.5], abs=0.03)

    job.run("press=random", "ratio=0.5")
    stored = kvexp.load_runs(job.output)
    assert list(stored["press"]) == ["no_press", "knorm", "knorm", "random"]
    assert list(stored["score/mean"][:3]) == list(table["score/mean"])

    predictions = kvexp.load_predictions(table["run"][2][:6], job.output)
    assert list(predictions["row"]) == list(range(6))
    assert predictions["score"].mean() == pytest.approx(table["score/mean"][2]) and table["score/mean"][2] > 0


def test_an_experiment_is_one_grid_on_one_prefill(job, no_mlflow):
    (job.presets / "experiment").mkdir()
    (job.presets / "experiment" / "mixed.yaml").write_text(
        "# @package _global_\ngrid: {products: [{press: spy, ratio: '0.25,0.5'}, {press: spy, budget: 8}]}"
    )
    del job.settings["press"], job.settings["ratio"]
    names = job.run("experiment=mixed")["name"]
    assert [name.partition(" code=")[0] for name in names] == ["spy ratio=0.25", "spy ratio=0.5", "spy budget=8"]
    assert sorted(row for _, row in job.seen()) == list(range(6))


def test_mistakes_raise(job):
    with pytest.raises(KvexpError, match="command line only"):
        job.run("hydra/launcher=joblib")
    with pytest.raises(KvexpError, match="There are no results"):
        kvexp.load_runs(job.output)
