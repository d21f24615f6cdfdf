"""An edit makes new results for the presses that run the edited code, and for no others."""

import importlib
import sys
from types import SimpleNamespace

import pytest

from kvexp.errors import KvexpError
from kvexp.presses import identity as identities
from kvexp.presses.catalog import build_press
from kvexp.presses.identity import identity, part_versions, users_code, users_digest
from kvexp.results.analysis.runs import latest
from kvexp.sources import code_of
from tests.support.runs import PRESETS, settings_for

SOME = ["no_press", "knorm", "snapkv", "adakv_snapkv", "tova", "kvzip", "kvgrad", "think", "decoding_snapkv"]
DEMOTED = "kvzip press.structure_demotion=0.1"
MINE = """
from kvexp.presses import Scorer
from kvexp.presses.scorers.kvcompose import aggregate
from identity_helper import weight

POWER = 2

class First(Scorer):
    def score(self, layer):
        return aggregate(layer.keys**POWER * weight(), "max", 2)

class Second(Scorer):
    def score(self, layer):
        return layer.values.sum(-1)

class Third(Second):
    pass
"""


def built(spec):
    return build_press(settings_for(*spec.split()).press)


def forget():
    for cached in (identities._reached, identities._frame_digest, identities._code):
        cached.cache_clear()


@pytest.fixture
def edit(monkeypatch):
    """Edits a built-in module, as if before it was imported."""

    def edit(name, old, new):
        module = identities._BUILT_IN[f"kvexp.{name}"]
        assert old.encode() in module.source
        edited = module._replace(source=module.source.replace(old.encode(), new.encode()))
        monkeypatch.setitem(identities._BUILT_IN, f"kvexp.{name}", edited)
        forget()

    yield edit
    forget()


@pytest.mark.parametrize(
    ("module", "old", "new", "changed"),
    [
        ("presses.scorers.window", "pooled.mean(1)", "pooled.amax(1)", ["snapkv", "adakv_snapkv", "decoding_snapkv"]),
        (
            "presses.scorers.window",
            "import avg_pool1d",
            "import max_pool1d as avg_pool1d",
            ["snapkv", "adakv_snapkv", "decoding_snapkv"],
        ),
        ("presses.scorers.kvzip", "OVERLAP = 8", "OVERLAP = 9", ["kvzip", "kvgrad", DEMOTED]),
        ("engine.gradients", ".square()", ".abs()", ["kvgrad"]),
        ("presses.transforms.channels", ".square().mean", ".abs().mean", ["think"]),
        ("presses.token_kinds", '"LNM"', '"LN"', [DEMOTED]),
        ("presses.ranking", "- place)", "+ place)", [*SOME[1:], DEMOTED]),
        ("presses.budget", "max(1, int(amount))", "max(2, int(amount))", [*SOME[1:], DEMOTED]),
        ("presses.scorers.window", '2404.14469"""', '2404.14469, reworded"""  # and a comment', []),
        (
            "presses.scorers.window",
            "pad(pooled.mean(1), (0, window))",
            "(\n pad(pooled.mean( 1 ),\n (0, window,),))",
            [],
        ),
    ],
)
def test_an_edit_of_built_in_code(edit, module, old, new, changed):
    presses = {spec: built(spec) for spec in [*SOME, DEMOTED]}
    before = {spec: identity(press) for spec, press in presses.items()}
    edit(module, old, new)
    assert [spec for spec, press in presses.items() if identity(press) != before[spec]] == changed


def test_no_two_presets_are_taken_for_each_other():
    presses = {built(f"{preset}") for preset in PRESETS}
    assert len({repr(identity(press)) for press in presses}) == len(presses)


def test_an_edit_of_a_users_code(tmp_path, monkeypatch, edit):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def known(source=MINE, helper="def weight(): return 1"):
        (tmp_path / "identity_mine.py").write_text(source)
        (tmp_path / "identity_helper.py").write_text(helper)
        monkeypatch.delitem(sys.modules, "identity_mine", raising=False)
        importlib.invalidate_caches()
        presses = [built(f"knorm press.scorer=identity_mine.{name}") for name in ("First", "Second", "Third")]
        assert {name for code in users_code(presses[0]) for name in code.files} == {
            "identity_mine.py",
            "identity_helper.py",
        }
        return [(identity(press), users_digest(press)) for press in presses]

    def changed(*sources):
        return [(new[0] != old[0], new[1] != old[1]) for new, old in zip(known(*sources), before, strict=True)]

    before, both, neither = known(), (True, True), (False, False)
    assert changed(MINE.replace("pass", '"""Documented."""  # and commented')) == [neither] * 3
    assert changed(MINE.replace('"max"', '"mean"')) == [both, neither, neither]
    assert changed(MINE.replace(".sum(", ".mean(")) == [neither, both, both]
    assert changed(MINE.replace("POWER = 2", "POWER = 3"))[0] == both
    assert changed(MINE, "def weight(): return 2")[0] == both
    edit("presses.scorers.kvcompose", "x.amax(dim)", "x.amin(dim)")
    assert changed() == [(True, False), neither, neither]
    assert users_digest(built("kvzip")) is None


def test_a_comparison_drops_the_runs_of_edited_code_and_no_others(edit):
    def run(spec, ratio):
        cell = SimpleNamespace(press="mine", config={"ratio": ratio, "spec": spec}, parts=part_versions(built(spec)))
        return SimpleNamespace(cell=cell, row_set="rows")

    stale, other = run("knorm", 0.9), run("tova", 0.9)
    edit("presses.scorers.simple", "return -layer.keys", "return layer.keys")
    fresh = run("knorm", 0.5)
    assert latest([stale, other, fresh]) == [other, fresh]


def test_a_file_that_was_edited_but_not_reloaded_is_refused(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    (tmp_path / "stale_press.py").write_text("import stale_part")
    (tmp_path / "stale_part.py").write_text("POWER = 2")
    press = importlib.import_module("stale_press")
    (tmp_path / "stale_part.py").write_text("POWER = 2.5")
    importlib.reload(press)
    with pytest.raises(KvexpError, match="Reload stale_part"):
        code_of("stale_press")
    importlib.reload(press.stale_part)
    assert code_of("stale_press").files["stale_part.py"] == b"POWER = 2.5"
