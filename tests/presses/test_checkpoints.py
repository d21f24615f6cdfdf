"""Presses that load a checkpoint: by the model's name, from a folder, or not at all."""

import shutil
from dataclasses import replace
from pathlib import Path
from warnings import catch_warnings

import pytest
import torch

from kvexp.errors import KvexpError, MeaninglessCell
from kvexp.models.snapshots import NotPublished, fetch
from kvexp.runner.cells import Cell
from tests.support.checkpoints import PUBLISHED, save_checkpoints
from tests.support.models import SHAPE, save_model
from tests.support.runs import Lab, assert_same, make_row, settings_for, text

ROW = make_row(text(80))


def folder_of(needs, press):
    return Path(needs[press].partition("=")[2])


@pytest.fixture
def bind(tiny, needs, monkeypatch):
    """Binds a press to the tiny model under a Hub name. The Hub holds the tests' checkpoints and nothing else."""
    root = folder_of(needs, "lukv").parent

    def from_hub(name, patterns, what):
        if not (root / name).is_dir():
            raise NotPublished(f"the Hub has no {name}")
        return fetch(str(root / name), patterns, what=what)

    monkeypatch.setattr("kvexp.presses.checkpoint.fetch", from_hub)
    return lambda press, name: Cell.of(settings_for(*press.split())).on(
        tiny.source.settings, replace(tiny.source.architecture, name=name)
    )


@pytest.mark.parametrize("press", PUBLISHED)
def test_the_published_checkpoint_is_found_by_the_models_name(bind, needs, press):
    assert repr(folder_of(needs, press)) in repr(bind(press, "owner/tiny").press)


@pytest.mark.parametrize("press", [*PUBLISHED, "lukv", "duo_attention"])
def test_a_model_without_one_is_skipped(bind, tiny, press):
    with pytest.raises(MeaninglessCell, match=rf"press={press}: .* checkpoint for owner/other"):
        bind(press, "owner/other")
    with pytest.raises(MeaninglessCell, match=r"the model is a local folder\. Give one as press\.checkpoint="):
        tiny.cell(press)


def test_an_unreachable_hub_and_a_missing_checkpoint_of_the_users_are_errors(bind, monkeypatch):
    with pytest.raises(KvexpError, match="the Hub has no me/mine") as raised:
        bind("qfilter press.checkpoint=me/mine", "owner/tiny")
    assert raised.type is KvexpError

    def unreachable(name, patterns, what):
        raise KvexpError("cannot reach the Hub")

    monkeypatch.setattr("kvexp.presses.checkpoint.fetch", unreachable)
    with pytest.raises(KvexpError, match="cannot reach the Hub") as raised:
        bind("qfilter", "owner/tiny")
    assert raised.type is KvexpError


def test_gates_may_cover_the_full_attention_layers_alone(tmp_path, needs):
    kinds = ["sliding_attention", "full_attention", "full_attention"]
    lab = Lab(save_model(tmp_path / "tiny", "gemma3_text", layer_types=kinds, sliding_window=8))
    [file] = folder_of(needs, "fastkvzip").rglob("*.pt")
    with catch_warnings(action="ignore"):
        gates = torch.load(file, weights_only=False)["module"]
    results = []
    for stored in (gates, gates[1:]):
        torch.save({"module": stored}, tmp_path / file.name)
        results.append(lab.one(f"fastkvzip press.checkpoint={tmp_path}", ROW))
    assert_same(*results)
    torch.save({"module": gates[2:]}, tmp_path / file.name)
    with pytest.raises(KvexpError, match="where the model needs"):
        lab.cell(f"fastkvzip press.checkpoint={tmp_path}")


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
