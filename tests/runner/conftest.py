import pytest
import torch

from kvexp.models.source import Source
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
    monkeypatch.setattr(Source, "load", lambda self: names.append(self.settings.name) or load(self))
    return names
