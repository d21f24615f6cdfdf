import pytest
import torch
from rich.console import Console

from kvexp.cli.sweep import compose_grid
from kvexp.fitting.job import TRAINERS, plan_jobs
from kvexp.fitting.run import run_fits
from tests.cli.conftest import command  # noqa: F401
from tests.runner.conftest import loads, no_mlflow  # noqa: F401

PRESSES = {
    "fastkvzip": "fit.steps=30 fit.batch_tokens=128",
    "kvzap_linear": "",
    "kvzap_mlp": "fit.epochs=4 fit.batch_tokens=128 fit.width=16",
    "restorekv": "fit.steps=30 fit.warm_up=3 fit.questions=2 fit.reply_tokens=12 fit.learning_rate=0.005",
}
PRESSES["restorekv_plus"] = PRESSES["restorekv"]


class Workshop:
    """Small fits in one folder. Later overrides win."""

    def __init__(self, folder, model):
        self.to, self.output, self.model = folder / "checkpoint", folder / "out", model

    def arguments(self, press, *overrides):
        small = f"press={press} fit.contexts=8 fit.held_out=0.25 fit.length=160 {PRESSES.get(press, '')}".split()
        places = [f"model.name={self.model}", "model.check=false", f"fit.to={self.to}", f"output_dir={self.output}"]
        return list({word.partition("=")[0]: word for word in (*small, *places, *overrides)}.values())

    def grid(self, press, *overrides):
        return compose_grid(["fit=quick", "dataset=practice", *self.arguments(press, *overrides)], [], "," in press)

    def fit(self, press, *overrides):
        return run_fits(self.grid(press, *overrides), Console(quiet=True))[-1]

    def trainer(self, press, *overrides):
        """With its examples, and before its first step."""
        [job], examples = plan_jobs(self.grid(press, *overrides))
        examples.mkdir(parents=True)
        trainer = TRAINERS[job.method](job.course(job.source.load(), examples))
        assert sum(trainer.prepare()) == len(job.texts)
        return trainer

    def weights(self):
        return {path.name: path.read_bytes() for path in self.to.rglob("*") if path.suffix in (".pt", ".safetensors")}


@pytest.fixture
def tracked(tmp_path, tiny_folder):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield Workshop(tmp_path, tiny_folder)
    torch.set_num_threads(threads)


@pytest.fixture
def shop(tracked, monkeypatch):
    """Without MLflow, whose new database takes seconds."""
    monkeypatch.setattr("kvexp.fitting.run.log_fit", lambda *arguments: None)
    return tracked
