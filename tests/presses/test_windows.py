"""The budget is the one asked for, however short the context or the model."""

import numpy as np
import pytest

from tests.support.models import save_model
from tests.support.runs import BARE, Lab, make_row, mask_of, spy_on_compressions, text


def test_a_context_shorter_than_the_window_is_still_answered(smollm):
    row = make_row("The ferry leaves at noon.\n\n", "When does the ferry leave?", max_new_tokens=7)
    result = smollm.one("snapkv ratio=0.1", row)
    assert result.prediction == "The ferry leaves at noon."
    assert result.context_tokens == 31 and result.floors == {"short_context": 1}


@pytest.mark.parametrize("ratio", [0.1, 0.5, 0.9])
@pytest.mark.parametrize(
    ("press", "sinks", "window"),
    [
        ("snapkv", 0, 7),
        ("compactor press.sink_size_start=40", 7, 4),
        ("expected_attention_plain press.n_sink=31", 7, 0),
        ("cap press.n_sink=40", 7, 0),
        ("cur press.num_sinks=40", 7, 0),
    ],
)
def test_shrunk_ends_leave_the_scores_to_decide(tiny, monkeypatch, press, sinks, window, ratio):
    compressions = spy_on_compressions(monkeypatch)
    result = tiny.one(f"{press} {BARE} ratio={ratio}", make_row(text(31), max_new_tokens=1))
    middle = slice(sinks, 31 - window)
    scores, keep = compressions[0].scores[..., middle].numpy(), mask_of(result)[..., middle]
    assert result.floors == {"short_context": 1}
    assert keep.any(2).all() and (scores.std(2) > 0).all()
    assert (np.where(keep, scores, np.inf).min(2) >= np.where(keep, -np.inf, scores).max(2)).all()


@pytest.mark.parametrize("press", ["snapkv", "adakv_snapkv", "critical_snapkv", "chunkkv", "composed"])
def test_a_window_that_fills_the_budget_is_counted(tiny, press):
    specs = [f"{press} {BARE} ratio={ratio}" for ratio in (0.5, 0.8)]
    [roomy], [filled] = tiny.grid(specs, [make_row(text(258), max_new_tokens=1)])
    assert not roomy.floors
    assert filled.floors == ({} if press == "composed" else {"protected_only": 3})  # there a second scorer decides


def test_a_pyramid_of_one_layer_removes_the_ratio(tmp_path):
    lab = Lab(save_model(tmp_path, num_hidden_layers=1))
    result = lab.one(f"pyramidkv {BARE} ratio=0.5 press.window_size=4", make_row(text(200), max_new_tokens=1))
    assert result.achieved_ratio == 0.5 and result.floors == {"pyramid_flat": 1}


def test_lagkv_counts_a_context_too_short_for_its_blocks(tiny):
    [[short, long]] = tiny.grid([f"lagkv {BARE} press.lag_size=16"], [make_row(text(n)) for n in (35, 68)])
    assert (short.floors, long.floors) == ({"lagkv_recent": 1}, {})
