import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
import yaml

from kvexp.results.publish import publish
from kvexp.results.store.store import Store
from tests.results.stand_ins import VERSIONS, fill, logged_runs, make_cell, make_result, make_rows, scored

ROOT = Path(__file__).parents[2]
BASELINE, PLAIN, DEMOTED = make_cell("no_press"), make_cell(), make_cell(demotion=0.25)
ROWS = make_rows(["needle", "words"], 2)
SCORES = scored({BASELINE.key: [100, 100, 100, 50], PLAIN.key: [100, 0, 0, 50], DEMOTED.key: [100, 100, 0, 0]})


def artifact(client, run, name):
    return Path(client.download_artifacts(run.info.run_id, name))


def history(client, run, name):
    return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, name))


def test_a_run_has_its_params_metrics_and_artifacts(store):
    usage = replace(
        make_result().usage,
        class_tokens=np.array([60, 20, 10, 10, 0, 0]),
        class_kept=np.array([[30, 2, 8, 10, 0, 0], [18, 0, 2, 10, 0, 0]]),
    )

    def result(cell, row):
        floors = {"empty_layer": 2, "pyramid_flat": 1} if row.index == 0 else {}
        kept = [[10 * row.index, 40], [0, 6]]
        return make_result(25 * row.index, kept, usage=usage, floors=floors, achieved_ratio=row.index / 10, kl=0.5)

    published = publish(store, fill(store, [PLAIN], ROWS[::-1], result))
    client, [run] = logged_runs(store.output_dir)
    assert (run.info.run_name, run.info.status, published.problem) == ("kvzip ratio=0.5", "FINISHED", None)
    params = {"press": "kvzip", "ratio": "0.5", "press.structure_demotion": "0.0", "model.name": "tiny"}
    assert params.items() <= run.data.params.items()
    assert run.data.tags["version.torch"] == "2.13.0"
    expected = {
        "score/mean": 37.5,
        "score/needle": 12.5,
        "score/words": 62.5,
        "ratio/achieved": 0.15,
        "guards/floor_activations": 3,
        "floors/pyramid_flat": 1,
        "keep_rate/words": 24 / 60,
        "keep_rate/numbers": 1 / 20,
        "keep_rate/answer": 3 / 4,
        "context_share/words": 60 / 100,
        "budget_share/words": 24 / 40,
        "fidelity/kl": 0.5,
        "cache/bytes": 61 * 512,
        "seconds/prefill_shared": 8,
        "seconds/decode": 2,
    }
    assert {name: run.data.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert dict(published.table.loc[0, list(expected)]) == pytest.approx(expected)
    assert "keep_rate/joiners" not in run.data.metrics
    assert run.data.metrics["score/mean_low"] < 37.5 < run.data.metrics["score/mean_high"]
    assert "conservative bound" in run.data.tags["mlflow.note.content"]
    assert history(client, run, "budget/kept") == [(0, 27.5), (1, 3)]
    assert history(client, run, "budget/kept_min_head") == [(0, 15), (1, 0)]

    lines = [json.loads(line) for line in artifact(client, run, "predictions.jsonl").read_text().splitlines()]
    assert [(line["row"], line["score"]) for line in lines] == [(0, 0), (1, 25), (2, 50), (3, 75)]
    assert lines[3]["kept_per_head"] == [[30, 40], [0, 6]]
    assert list(client.load_table(run.info.experiment_id, "predictions_table.json")["score"]) == [0, 25, 50, 75]
    assert yaml.safe_load(artifact(client, run, "config.yaml").read_text()) == PLAIN.config
    assert artifact(client, run, "budget.png").read_bytes().startswith(b"\x89PNG")
    assert artifact(client, run, "report.html").read_bytes() == published.report.read_bytes()
    assert Path(run.info.artifact_uri).is_relative_to(store.output_dir)


def test_every_task_with_an_answer_in_its_context_weighs_the_same_in_the_answers_keep_rate(store):
    answers = {"needle": (4, 4.0), "counting": (400, 0.0), "summary": (0, 0.0)}

    def result(cell, row):
        tokens, kept = answers[row.task]
        return make_result(usage=replace(make_result().usage, answer_tokens=tokens, answer_kept=kept))

    assert publish(store, fill(store, [PLAIN], make_rows(answers, 1), result)).table.loc[0, "keep_rate/answer"] == 0.5


def test_repeating_reads_no_result_and_writes_no_file(store, monkeypatch):
    def files():
        paths = (path for path in store.output_dir.rglob("*") if path.is_file() and path.suffix != ".lock")
        return {path: path.stat().st_mtime_ns for path in paths}

    first = publish(store, fill(store, [BASELINE, PLAIN], ROWS, SCORES))
    elsewhere = [replace(cell, config=cell.config | {"batch_size": 8}) for cell in (BASELINE, PLAIN)]
    grid_id = fill(store, elsewhere, ROWS)
    before = files()
    monkeypatch.setattr(Store, "results", None)
    monkeypatch.setattr(Store, "column", None)
    second = publish(store, grid_id)
    assert second.problem is None
    assert second.table.equals(first.table)
    assert files() == before


def test_a_wider_grid_adds_differences_to_the_run_that_it_shares(store):
    publish(store, fill(store, [DEMOTED], ROWS, SCORES))
    client, [alone] = logged_runs(store.output_dir)
    written = artifact(client, alone, "predictions.jsonl").stat().st_mtime_ns
    assert "vs_twin/mean" not in alone.data.metrics

    demoted = replace(DEMOTED, config=DEMOTED.config | {"output_dir": "./outputs"})
    published = publish(store, fill(store, [BASELINE, PLAIN, demoted], ROWS, SCORES))
    client, runs = logged_runs(store.output_dir)
    assert (published.problem, len(runs), runs[0].info.run_id) == (None, 3, alone.info.run_id)
    expected = {"vs_twin/mean": 12.5, "vs_twin/needle": 50, "vs_twin/words": -25, "vs_baseline/mean": -37.5}
    assert expected.items() <= runs[0].data.metrics.items()
    assert {run.data.tags["grid"] for run in runs} == {published.grid_id}
    assert len(history(client, alone, "budget/kept")) == 3
    assert len(history(client, alone, "score/mean")) == 1
    assert artifact(client, alone, "predictions.jsonl").stat().st_mtime_ns == written


def test_recomputed_results_replace_the_old_ones_everywhere(store):
    grid_id = fill(store, [BASELINE, PLAIN], ROWS, lambda cell, row: make_result(100, floors={"empty_layer": 1}))
    publish(store, grid_id)
    client, (baseline, _) = logged_runs(store.output_dir)
    client.update_run(baseline.info.run_id, name="my reference")
    client.set_tag(baseline.info.run_id, "mlflow.note.content", "my note")

    store.put((BASELINE.key, row, make_result(62.3, prediction="new")) for row in ROWS)
    published = publish(store, grid_id)
    client, (baseline, plain) = logged_runs(store.output_dir)
    assert (baseline.data.metrics["score/mean"], baseline.data.metrics["floors/empty_layer"]) == (62.3, 0)
    assert plain.data.metrics["vs_baseline/mean"] == pytest.approx(37.7)
    assert len(history(client, baseline, "budget/kept")) == 3
    assert artifact(client, baseline, "predictions.jsonl").read_text().count('"prediction":"new"') == 4
    assert ">62.3<" in published.report.read_text()
    assert artifact(client, baseline, "report.html").read_text() == published.report.read_text()
    assert (baseline.info.run_name, baseline.data.tags["mlflow.note.content"]) == ("my reference", "my note")


def test_an_incomplete_run_has_no_score_and_is_completed_in_place(store):
    grid_id = store.add_grid("", [(PLAIN, ROWS), (DEMOTED, ROWS)], VERSIONS)
    store.put((PLAIN.key, row, make_result()) for row in ROWS[:3])
    store.fail(PLAIN.key, ROWS[3], "row 3 does not fit in memory")
    published = publish(store, grid_id)
    _, failed = logged_runs(store.output_dir)
    assert list(published.table["status"]) == ["failed", "incomplete"]
    assert published.table["score/mean"].isna().all()
    assert [run.info.status for run in failed] == ["FAILED", "FAILED"]
    assert [run.data.metrics for run in failed] == [{"rows/finished": 3}, {"rows/finished": 0}]
    assert "row 3 does not fit" in failed[0].data.tags["mlflow.note.content"]
    assert "row 3 does not fit" in published.report.read_text()

    publish(store, fill(store, [PLAIN, DEMOTED], ROWS, lambda cell, row: make_result(0)))
    _, finished = logged_runs(store.output_dir)
    assert [(run.info.run_id, run.info.status) for run in finished] == [(r.info.run_id, "FINISHED") for r in failed]
    assert finished[0].data.metrics["score/mean"] == 75
    assert "does not fit" not in finished[0].data.tags["mlflow.note.content"]


@pytest.mark.parametrize(
    "step",
    [
        "mlflow.MlflowClient.log_batch",
        "mlflow.MlflowClient.set_terminated",
        "kvexp.results.mlflow.run.LoggedRun.set_tags",
    ],
)
def test_publishing_cut_short_is_finished_by_the_next(store, monkeypatch, step):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt  # which nothing catches, so MLflow is left as after a kill

    grid_id = fill(store, [PLAIN], ROWS, SCORES)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(step, interrupt)
        publish(store, grid_id)
    publish(store, grid_id)
    client, [run] = logged_runs(store.output_dir)
    assert (run.info.status, run.data.metrics["score/mean"]) == ("FINISHED", 37.5)
    assert len(history(client, run, "budget/kept")) == 3
    assert {"predictions.jsonl", "report.html"} <= {file.path for file in client.list_artifacts(run.info.run_id)}


def test_awkward_task_names_get_metrics_of_their_own(store):
    tasks = ["mean", "mean_low", "a/b (x=1)", "a/b [x=1]", "a_b_x_1", "a", "a_low", "..", "", "हिन्दी", "x" * 300]
    cell = replace(PLAIN, config=PLAIN.config | {"dataset": {"name": "file", "tasks": tasks}})
    published = publish(store, fill(store, [cell], make_rows(tasks, 1), lambda _, row: make_result(row.index**2)))
    client, [run] = logged_runs(store.output_dir)
    assert published.problem is None
    assert run.data.metrics["score/mean"] == 35
    assert len([name for name in run.data.metrics if name.startswith("score/")]) == 3 * (len(tasks) + 1)
    lines = artifact(client, run, "scores.csv").read_text().splitlines()[2:]
    assert [run.data.metrics[line.rpartition(",")[2]] for line in lines] == [i**2 for i in range(len(tasks))]


def test_cells_with_their_own_models_rows_and_experiments(store):
    other = [make_cell(press, model="other", experiment_name="Default") for press in ("no_press", "kvzip")]
    runs = [(BASELINE, ROWS), (PLAIN, ROWS), (other[0], ROWS[:2]), (other[1], ROWS[:2])]
    for score, (cell, rows) in zip((90, 70, 50, None), runs, strict=True):
        store.put((cell.key, row, make_result(score)) for row in rows)
    published = publish(store, store.add_grid("", runs, VERSIONS))
    assert list(published.table["model.name"]) == ["tiny", "tiny", "other", "other"]
    np.testing.assert_equal(list(published.table["vs_baseline/mean"]), [np.nan, -20, np.nan, np.nan])
    _, logged = logged_runs(store.output_dir)
    assert [run.info.experiment_id for run in logged] == ["1", "1", "0", "0"]
    assert all(Path(run.info.artifact_uri).is_relative_to(store.output_dir) for run in logged)


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_moved_or_copied_folder_keeps_its_artifacts(store, tmp_path, move):
    publish(store, fill(store, [PLAIN], ROWS, SCORES))
    target = tmp_path / "50%20 #1; why?"
    move(store.output_dir, target)
    with Store(target) as moved:
        assert publish(moved, fill(moved, [PLAIN, DEMOTED], ROWS, SCORES)).problem is None
    _, runs = logged_runs(target)
    folders = [Path(unquote(run.info.artifact_uri)) for run in runs]
    assert [folder.is_relative_to(target) for folder in folders] == [True, True]
    assert [len((folder / "predictions.jsonl").read_text().splitlines()) for folder in folders] == [4, 4]
    assert ["demotion=0.25" in (folder / "report.html").read_text() for folder in folders] == [False, True]
    assert len(list(store.output_dir.glob("artifacts/*"))) == (move is shutil.copytree)


def test_a_deleted_mlflow_database_or_report_is_made_again(store):
    grid_id = fill(store, [PLAIN], ROWS, SCORES)
    publish(store, grid_id).report.unlink()
    (store.output_dir / "mlflow.db").unlink()
    assert publish(store, grid_id).report.exists()
    _, [run] = logged_runs(store.output_dir)
    assert run.data.metrics["score/mean"] == 37.5


def test_a_deleted_experiment_or_damaged_database_is_a_problem_and_not_a_crash(store):
    grid_id = fill(store, [PLAIN], ROWS, SCORES)
    publish(store, grid_id)
    client, [run] = logged_runs(store.output_dir)
    client.delete_experiment(run.info.experiment_id)
    assert "'kvexp' was deleted" in publish(store, grid_id).problem
    (store.output_dir / "mlflow.db").write_text("not a database" * 99)
    assert "mlflow.db: file is not a database" in publish(store, grid_id).problem


def test_two_commands_publish_into_a_new_folder_at_once(tmp_path):
    script = """
import sys
from kvexp.results.publish import publish
from kvexp.results.store.store import Store
from tests.results.stand_ins import fill, make_cell, make_rows
with Store(sys.argv[1]) as store:
    sys.exit(publish(store, fill(store, [make_cell("no_press"), make_cell(sys.argv[2])], make_rows())).problem)
"""
    command = [sys.executable, "-c", script, str(tmp_path / "new")]
    commands = [subprocess.Popen([*command, press], cwd=ROOT) for press in ("snapkv", "tova")]
    assert [process.wait(120) for process in commands] == [0, 0]
    _, runs = logged_runs(tmp_path / "new")
    assert sorted(run.data.params["press"] for run in runs) == ["no_press", "snapkv", "tova"]
    assert {run.info.status for run in runs} == {"FINISHED"}
