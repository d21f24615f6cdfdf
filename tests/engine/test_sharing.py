"""Sharing and batching change the time, and nothing else."""

import pytest

from kvexp.models.model import Model
from tests.support.runs import PRESETS, assert_same, make_row, text

ROWS = [
    make_row(text(150, 1), "Who?", 0, 5),
    make_row(text(150, 1), "And what does the mill keep?", 1, 9),
    make_row(text(9, 2), "Why?", 2, 12),
    make_row(text(300, 3), "", 3, 2),
]
EVICTING = "press.compression_interval=2 press.target_size=20"


def spec_for(press, needs):
    return f"{press} {needs[press]} ratio=0.6 {EVICTING * ('decoding' in press or press.startswith('cam_'))}"


@pytest.fixture(scope="module")
def together(tiny, needs):
    return dict(zip(PRESETS, tiny.grid([spec_for(press, needs) for press in PRESETS], ROWS), strict=True))


@pytest.mark.parametrize("press", PRESETS)
def test_a_grid_equals_its_cells_and_rows_run_singly(tiny, needs, together, press):
    for row, result in zip(ROWS, together[press], strict=True):
        assert_same(result, tiny.one(spec_for(press, needs), row))


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_neither_order_nor_batch_size_matters(tiny, needs, together, batch_size):
    presses = ["random", "kvzip", "adakv_snapkv", "decoding_knorm"]
    grid = tiny.grid([f"{spec_for(press, needs)} batch_size={batch_size}" for press in presses], ROWS[::-1])
    for press, results in zip(presses, grid, strict=True):
        for first, second in zip(together[press], results[::-1], strict=True):
            assert_same(first, second)


def test_ratios_demotions_and_questions_add_no_pass_over_the_context(tiny, needs, monkeypatch):
    starts, run = [], Model.run

    def noting(self, inputs, positions, *rest, **options):
        if len(inputs) == 1 and (inputs.shape[1] >= 150 or inputs.is_floating_point()):
            starts.append("restore" if inputs.is_floating_point() else "replay" if positions[0, 0] else "prefill")
        return run(self, inputs, positions, *rest, **options)

    def passes(presses, variants, rows):
        starts.clear()
        tiny.grid([f"{press} {needs[press]} {variant}" for press in presses for variant in variants], rows)
        return starts

    monkeypatch.setattr(Model, "run", noting)
    many = [f"ratio={r} press.structure_demotion={d}" for r in (0.25, 0.5, 0.9) for d in (0, 0.25)]
    streamed = ["snapkv", "block_keydiff", "chunk_knorm", "critical_adakv_snapkv", "merging_knorm", "fastkvzip"]
    assert passes(streamed, many, ROWS[:2]) == ["prefill"]
    assert passes(["kvzip"], [""], ROWS[:1]) == ["prefill", "replay"]
    assert passes(["kvzip", "kvzip_plus", "restorekv", *streamed], many, ROWS[:2]) == ["prefill", "replay", "restore"]
    assert passes(["kvcompose", "kvcompose_unstructured"], many, ROWS[:2]) == ["prefill", "replay"]
    assert passes(["kvzip"], ["ratio=0", "ratio=1"], ROWS[:1]) == ["prefill"]


def test_all_cells_and_contexts_decode_as_one_batch(tiny):
    rows, before = [make_row(text(60, seed), max_new_tokens=10) for seed in range(3)], tiny.model.forward_passes
    tiny.grid([f"{press} ratio={ratio}" for press in ("knorm", "tova") for ratio in (0.3, 0.6)], rows)
    assert tiny.model.forward_passes - before <= 3 + 1 + 9  # the prefills, all questions, and the steps
