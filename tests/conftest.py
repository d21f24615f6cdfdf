import os

import pytest

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", HF_HUB_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0")
os.environ.pop("MLFLOW_TRACKING_URI", None)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests.support.models import save_model

    return save_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    from tests.support.runs import Lab

    return Lab(tiny_folder)


@pytest.fixture(scope="session")
def needs(tmp_path_factory):
    """By preset, the overrides without which it cannot run on the tiny model."""
    from tests.support.checkpoints import overrides, save_checkpoints

    return overrides(save_checkpoints(tmp_path_factory.mktemp("checkpoints")))


@pytest.fixture(scope="session")
def smollm():
    """The one fixture that downloads."""
    from tests.support.runs import Lab

    return Lab("HuggingFaceTB/SmolLM2-135M-Instruct")
