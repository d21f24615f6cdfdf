import pytest
import torch

from kvexp.models.source import Source
from kvexp.runner.worker import Worker
from tests.runner.commands import Job


@pytest.fixture
def job(tmp_path, tiny_folder, monkeypatch):
    job = Job(tmp_path, tiny_folder)
    monkeypatch.setenv("SPY_LOG", str(job.log))
    # Drawing the figures would take most of each test. A job in a process of its own still draws them.
    monkeypatch.setattr("kvexp.results.report.page.write_report", lambda *arguments: arguments[-1].write_text("report"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on tensors this small, more only wait for each other
    yield job
    torch.set_num_threads(threads)


@pytest.fixture
def no_mlflow(monkeypatch):
    """A new MLflow database takes seconds."""
    monkeypatch.setattr("kvexp.results.publish.track", lambda *arguments: None)


@pytest.fixture
def loads(monkeypatch):
    """The names of the models that get loaded."""
    names, load = [], Source.load
    monkeypatch.setattr(Source, "load", lambda self, *rest: names.append(self.settings.name) or load(self, *rest))
    return names


@pytest.fixture
def computed(monkeypatch):
    """Takes the (press, ratio, row) that were computed since it was last called."""
    tasks, run = [], Worker.run

    def noting(self, jobs):
        for outcomes in run(self, jobs):
            ended = [(self.cells[o.cell_key].settings, o.row_key) for o in outcomes if o.is_final]
            tasks.extend((settings.press_name, settings.ratio, row) for settings, row in ended)
            yield outcomes

    def take():
        taken, tasks[:] = tasks[:], []
        return taken

    monkeypatch.setattr(Worker, "run", noting)
    return take
