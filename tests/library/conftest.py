import pytest

import kvexp
from kvexp.models.model import Model


@pytest.fixture(scope="session")
def model(tiny_folder):
    return kvexp.load(tiny_folder)


@pytest.fixture
def passes(monkeypatch):
    """The first position and the number of tokens of each forward pass."""
    found, run = [], Model.run

    def noting(self, inputs, positions, *rest, **options):
        found.append((int(positions.min()), positions.numel()))
        return run(self, inputs, positions, *rest, **options)

    monkeypatch.setattr(Model, "run", noting)
    return found
