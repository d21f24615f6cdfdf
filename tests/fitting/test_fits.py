"""Whole fits: every press and kind of model, the published layouts, and what a stop leaves."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from mlflow import MlflowClient
from safetensors.torch import load_file

from kvexp.errors import KvexpError
from kvexp.fitting.samples import SampleTrainer
from kvexp.fitting.trainer import Course
from kvexp.fitting.training import Training
from tests.fitting.conftest import PRESSES
from tests.runner.commands import finish, wait_for
from tests.support.families import FAMILIES
from tests.support.models import save_model
from tests.support.runs import Lab, make_row, text

ROW = make_row(text(200))


@pytest.fixture
def calm(shop, tmp_path):
    """The usual tiny model is chaotic: what its restore tokens learn on one context says nothing of the next."""
    shop.model = save_model(tmp_path / "tiny", initializer_range=0.1)


def layout(folder):
    """Each tensor's file, name and number of axes."""
    found = set()
    for path in folder.rglob("*.safetensors"):
        found |= {(path.name, name, x.ndim) for name, x in load_file(path).items()}
    for path in folder.rglob("*.pt"):
        gates = torch.load(path, weights_only=False)["module"]
        found |= {(path.relative_to(folder), n, k, x.shape) for n, gate in enumerate(gates) for k, x in gate.items()}
    return found


@pytest.mark.usefixtures("calm")
@pytest.mark.filterwarnings("ignore:numpy.core")
@pytest.mark.parametrize("press", PRESSES)
def test_the_held_out_loss_falls_and_the_checkpoint_has_the_published_layout(shop, needs, tmp_path, press):
    losses = [loss for _, loss in shop.fit(press).curves.held_out]
    assert losses[-1] < 0.9 * losses[0]
    ours, published = layout(shop.to), layout(tmp_path / needs[press].partition("=")[2])
    assert published <= ours if "restorekv" in press else published == ours  # the stand-in adapts fewer projections
    assert not (shop.to / "unfinished").exists()
    assert Lab(shop.model).one(f"{press} press.checkpoint={shop.to}", ROW).generated_tokens


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "phi3 longrope", "gemma3, multimodal", "gemma4, multimodal", "qwen3_next", "olmo3"]
)
def test_other_kinds_of_model_are_fitted_and_run(shop, tmp_path, family):
    shop.model = save_model(tmp_path / "model", FAMILIES[family][0], **FAMILIES[family][1])
    small = ["fit.contexts=2", "fit.steps=2", "fit.epochs=1", "fit.questions=1", "fit.reply_tokens=3", "fit.width=4"]
    presses = "fastkvzip", "kvzap_mlp", "restorekv_plus"
    (_, first), *_, (_, last) = shop.fit(",".join(presses), *small).curves.held_out
    assert first != last
    grid = Lab(shop.model).grid([f"{press} press.checkpoint={shop.to / press}" for press in presses], [ROW])
    assert all(result.achieved_ratio > 0 for [result] in grid[::2])


@pytest.mark.usefixtures("calm")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("press", ["fastkvzip", "restorekv"])
def test_a_model_in_half_precision_is_fitted(shop, press, dtype):
    losses = [loss for _, loss in shop.fit(press, f"model.dtype={dtype}").curves.held_out]
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("press", ["fastkvzip", "kvzap_linear", "kvzap_mlp", "restorekv"])
def test_a_fit_that_is_stopped_twice_ends_with_the_same_weights_and_curves(shop, tmp_path, monkeypatch, press):
    curves, weights, shop.to = shop.fit(press).curves, shop.weights(), tmp_path / "stopped"
    store, save, stored, saved = Course.store, Training._save, [], []

    def storing(self, number, tensors):
        stored.append(number)
        if len(stored) == 3:
            raise KeyboardInterrupt
        store(self, number, tensors)

    def saving(self):
        saved.append(self.done)
        if len(saved) == 3:
            raise KeyboardInterrupt
        save(self)

    monkeypatch.setattr(Course, "store", storing)
    monkeypatch.setattr(Training, "_save", saving)
    monkeypatch.setattr("kvexp.fitting.training.SAVE_SECONDS", 0)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            shop.fit(press)
    with pytest.raises(KvexpError, match="another fit has stopped there"):
        shop.fit(press, "seed=1")
    next(shop.to.rglob("5.safetensors")).write_bytes(b"")
    assert shop.fit(press).curves == curves
    assert shop.weights() == weights
    assert saved[:4] == [1, 2, 3, 3]
    assert stored.count(7) == (2 if press == "restorekv" else 1)  # its replies are one batch with the lost one's


def test_a_killed_command_resumes_and_mlflow_has_each_point_once(tracked, command, loads):
    arguments = ["fit", *tracked.arguments("fastkvzip", "fit.steps=300")]
    program = "import kvexp.fitting.training as t; t.SAVE_SECONDS = 0; from kvexp.cli.main import main; main()"
    process = subprocess.Popen(
        [sys.executable, "-c", program, *arguments],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    saved = tracked.to / "unfinished"
    wait_for(lambda: any(torch.load(path)["done"] > 70 for path in saved.glob("*.pt")), process)
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(KvexpError, match="another fit is writing to"):
        tracked.fit("fastkvzip", "fit.steps=300")
    process.kill()
    finish(process)

    for _ in range(2):
        code, out, _ = command(*arguments)
        assert not code
        assert f"Use: press=fastkvzip press.checkpoint={tracked.to}" in out
    assert len(loads) == 1
    client = MlflowClient(f"sqlite:///{tracked.output / 'mlflow.db'}")
    [run] = client.search_runs([client.get_experiment_by_name("kvexp fits").experiment_id])
    assert (run.info.status, run.data.params["fit.steps"]) == ("FINISHED", "300")
    for name, points in json.loads((tracked.to / "fit.json").read_text())["curves"].items():
        logged = client.get_metric_history(run.info.run_id, f"loss/{name}")
        assert sorted([metric.step, metric.value] for metric in logged) == points
        assert points[-1][0] == (0 if name == "baseline" else 300)


def test_the_gates_of_one_command_share_their_examples(shop, monkeypatch):
    sample, sampled = SampleTrainer._sample, []
    monkeypatch.setattr(SampleTrainer, "_sample", lambda self, n: sampled.append(n) or sample(self, n))
    shop.fit("fastkvzip,kvzap_linear", "fit.steps=2")
    assert sampled == list(range(8))
    assert sorted(path.name for path in shop.to.iterdir()) == ["fastkvzip", "kvzap_linear"]


def test_a_fit_outlives_mlflow(tracked, command, monkeypatch):
    def down(*arguments):
        raise KvexpError("MLflow is down")

    monkeypatch.setattr("kvexp.fitting.run.log_fit", down)
    code, out, err = command("fit", *tracked.arguments("kvzap_linear"))
    assert (code, "The held-out loss is" in out, "MLflow is down" in err) == (1, True, True)
    assert list(tracked.weights()) == ["model.safetensors"]
