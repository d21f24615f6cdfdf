"""Presses that load a checkpoint: by the model's name, from a folder, or not at all."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kvexp.errors import KvexpError
from kvexp.runner.plan import Cell
from tests.support.checkpoints import PUBLISHED, save_checkpoints
from tests.support.models import SHAPE
from tests.support.runs import Lab, assert_same, make_row, settings_for, text

ROW = make_row(text(80))


def folder_of(needs, press):
    return Path(needs[press].partition("=")[2])


@pytest.fixture
def bind(tiny, needs, monkeypatch):
    """Binds a press to the tiny model under a Hub name. The Hub holds the tests' checkpoints and nothing else."""
    root = folder_of(needs, "lukv").parent

    def download(name, patterns, revision):
        if not (root / name).is_dir():
            raise OSError("404")
        return root / name

    monkeypatch.setattr("kvexp.models.snapshots._download", download)
    return lambda press, name: Cell.of(settings_for(press)).on(
        tiny.source.settings, replace(tiny.source.architecture, name=name)
    )


@pytest.mark.parametrize("press", PUBLISHED)
def test_the_published_checkpoint_is_found_by_the_models_name(bind, needs, press):
    assert repr(folder_of(needs, press)) in repr(bind(press, "owner/tiny").press)


@pytest.mark.parametrize("press", [*PUBLISHED, "lukv", "duo_attention"])
def test_a_model_without_one_is_told_so(bind, tiny, press):
    with pytest.raises(KvexpError, match=rf"press={press}: .* checkpoint for owner/other"):
        bind(press, "owner/other")
    with pytest.raises(KvexpError, match=r"the model is a local folder\. Give one as press\.checkpoint="):
        tiny.cell(press)


def test_another_models_checkpoint_is_refused(tiny, tmp_path):
    other = save_checkpoints(tmp_path, SHAPE | {"hidden_size": 16, "head_dim": 4})
    for press, name in PUBLISHED.items():
        with pytest.raises(KvexpError, match="where the model needs"):
            tiny.cell(f"{press} press.checkpoint={other / name}")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_runs_no_code(tiny, needs, tmp_path):
    torch.save({"module": Touches(tmp_path / "ran")}, tmp_path / "q2_dim16_sink16.pt")
    with pytest.raises(KvexpError, match=r"is not a FastKVzip checkpoint.*holds more than weights$"):
        tiny.cell(f"fastkvzip press.checkpoint={tmp_path}")

    adapter = shutil.copytree(folder_of(needs, "restorekv"), tmp_path / "adapter")
    (adapter / "adapter_model.safetensors").unlink()
    torch.save({"weight": Touches(tmp_path / "ran")}, adapter / "adapter_model.bin")
    [[outcome]] = tiny.outcomes([f"restorekv press.checkpoint={adapter}"], [ROW])
    assert outcome.error and not (tmp_path / "ran").exists()


def test_an_adapter_never_affects_another_cell(tiny_folder, needs):
    lab, plain = Lab(tiny_folder), ["no_press", "kvzip"]
    adapted = [f"{press} {needs[press]}" for press in ("restorekv", "restorekv_plus")]
    before = lab.grid(plain, [ROW])
    beside = lab.grid(adapted + plain, [ROW])
    for [first], [second], [third] in zip(before, beside[2:], lab.grid(plain, [ROW]), strict=True):
        assert_same(first, second)
        assert first.first_token_logprobs == third.first_token_logprobs
    assert_same(beside[1][0], Lab(tiny_folder).one(adapted[1], ROW))
