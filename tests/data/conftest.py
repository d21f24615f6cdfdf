from pathlib import Path

import pytest
from omegaconf import OmegaConf

from kvexp.data.load import load_rows
from kvexp.data.settings import parse_dataset

PRESETS = Path(__file__).parents[2] / "conf" / "dataset"


def _no_tokenizer(text):
    raise AssertionError("only generated data may ask for the tokenizer")


@pytest.fixture(scope="session")
def dataset_settings():
    """The settings of a shipped preset, with overrides."""

    def build(preset, **overrides):
        plain = {key: str(value) if isinstance(value, Path) else value for key, value in overrides.items()}
        return parse_dataset(OmegaConf.to_container(OmegaConf.load(PRESETS / f"{preset}.yaml")) | plain)

    return build


@pytest.fixture(scope="session")
def load(dataset_settings):
    def build(preset, *, seed=0, count_tokens=_no_tokenizer, **overrides):
        return load_rows(dataset_settings(preset, **overrides), seed=seed, count_tokens=count_tokens)

    return build


@pytest.fixture(scope="session")
def read(load, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def build(name, data, **overrides):
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return list(load("file", path=folder / name, **overrides))

    return build


@pytest.fixture
def offline(monkeypatch, tmp_path):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
