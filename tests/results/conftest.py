import shutil

import pytest

from kvexp.results.mlflow.backend import connect
from kvexp.results.store.store import Store


@pytest.fixture(scope="session")
def empty_mlflow_database(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    with connect(folder):
        return folder / "mlflow.db"


@pytest.fixture
def store(tmp_path, empty_mlflow_database):
    """Comes with MLflow's database, whose migrations would cost each test a second."""
    with Store(tmp_path / "outputs") as store:
        shutil.copy(empty_mlflow_database, store.output_dir)
        yield store
