"""Presets, and the parts that they combine."""

import re
import sys
from pathlib import Path

import pytest

from kvexp.cli.sweep import compose_grid
from kvexp.errors import KvexpError
from kvexp.runner.cells import Cell
from kvexp.runner.tasks import Task
from tests.support.runs import PRESETS, make_row, mask_of, text

DOCS = Path(__file__).parents[2] / "docs"
# kvpress 0.5.5's evaluation registry, in lower case, without cam_adakv_snapkv.
REGISTRY = """
    adakv_compactor adakv_snapkv block_keydiff cam_knorm cam_streaming_llm cam_tova chunkkv compactor
    critical_adakv_expected_attention critical_adakv_snapkv critical_expected_attention critical_snapkv cur
    decoding_adakv_expected_attention_e2 decoding_adakv_snapkv decoding_keydiff decoding_knorm decoding_qfilter
    decoding_streaming_llm decoding_tova duo_attention duo_attention_on_the_fly expected_attention fastkvzip finch
    keydiff knorm kvcompose kvcompose_unstructured kvzap_linear kvzap_mlp kvzap_mlp_head kvzap_mlp_layer kvzip
    kvzip_plus lagkv lukv merging_expected_attention merging_knorm merging_kvzap_mlp merging_snapkv no_press
    observed_attention pyramidkv qfilter random restorekv restorekv_plus snap_think snapkv streaming_llm think tova
"""
ROW = make_row(text(100), max_new_tokens=2)


def test_every_name_of_kvpress_is_a_preset_and_every_preset_is_documented():
    assert set(REGISTRY.split()) <= set(PRESETS)
    assert set(PRESETS) <= set(re.findall(r"`(\w+)`", (DOCS / "presses.md").read_text()))


def test_every_preset_runs_query_aware(tiny, needs):
    specs = [f"{press} {needs[press]} query_aware=true" for press in PRESETS]
    assert {result.context_tokens for [result] in tiny.grid(specs, [ROW])} == {2 + 100 + len(ROW.question)}


WRAPPERS = ["allocator=" + name for name in ("AdaKV", "CriticalKV", "CriticalAdaKV", "Global", "Pyramid", "Composite")]
WRAPPERS += ["allocator=Block press.block_size=16", "allocator=Chunk press.chunk_length=34"]
WRAPPERS += ["allocator=ChunkKV press.chunk_length=17", "transform=Merging", "transform=KeyRerotation"]


@pytest.mark.parametrize(
    "scorer",
    ["random", "keydiff", "streaming_llm", "tova", "expected_attention_plain", "compactor", "kvzap_mlp_head", "cur"],
)
def test_wrappers_take_any_scorer(tiny, needs, scorer):
    specs = [f"{scorer} {needs[scorer]} ratio=0.5 press.{wrapper}" for wrapper in WRAPPERS]
    assert [result.kept_per_head.mean() for [result] in tiny.grid(specs, [ROW])] == [51] * len(specs)


@pytest.mark.parametrize(
    "spec",
    [
        "knorm press.scorer=KVzip press.allocator=Block",
        "chunk_knorm press.scorer=KVCompose",
        "decoding_knorm press.while_decoding.scorer=KVzip",
    ],
)
def test_wrappers_that_score_again_refuse_a_replay(tiny, spec):
    with pytest.raises(KvexpError, match="needs a replay"):
        tiny.cell(spec)


def test_blocks_change_nothing_for_a_scorer_that_judges_each_token_alone(tiny):
    [plain], [blocked] = tiny.grid(["knorm", "knorm press.allocator=Block press.block_size=7"], [ROW])
    assert plain.keep == blocked.keep


def test_a_chunk_is_scored_as_the_start_of_the_context_would_be(tiny):
    whole = tiny.one("snapkv press.window_size=8 press.allocator=Chunk press.chunk_length=42", ROW)
    start = tiny.one("snapkv press.window_size=8", make_row(ROW.context[:40]))
    assert (mask_of(whole)[..., :42] == mask_of(start)).all()


def test_the_worked_example_in_the_docs(tiny, tmp_path, monkeypatch):
    files = re.findall(r"```\w+\n# (my_presets/\S+)\n(.*?)```", (DOCS / "tutorial.md").read_text(), re.S)
    assert len(files) == 2 and sum(code.count("\n") + 1 for _, code in files) < 30
    for name, code in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    monkeypatch.setattr(sys, "path", sys.path[:])
    [settings] = compose_grid(
        ["press=value_norm", "press.n_sink=3", "save_masks=true"], [tmp_path / "my_presets"], False
    )
    cell, values = Cell.of(settings).on(tiny.source.settings, tiny.source.architecture), []
    projection = tiny.model.decoder.layers[1].self_attn.v_proj
    with projection.register_forward_hook(lambda _, __, output: values.append(output[0].unflatten(1, (2, -1)))):
        [[outcome]] = tiny.worker([cell]).run(iter([[Task(cell.key, ROW)]]))
    largest = values[0][3:, 0].norm(dim=-1).topk(51 - 3).indices + 3
    assert mask_of(outcome.result)[1, 0].nonzero()[0].tolist() == [0, 1, 2, *sorted(largest.tolist())]
