import numpy as np
import pytest
import torch

from kvexp.errors import MeaninglessCell
from kvexp.presses.adjusters.base import scaled
from kvexp.presses.scorers import Knorm
from kvexp.runner.tasks import Task
from tests.support.runs import BARE, make_row, mask_of, spy_on_compressions, text


def viewed(lab, spec, context):
    cell = lab.cell(spec)
    [[outcome]] = lab.worker([cell]).run(iter([[Task(cell.key, make_row(context, max_new_tokens=1), view=True)]]))
    return outcome.result


def demoted_text(lab, context, spec="knorm"):
    texts = lab.prompt(spec, make_row(context)).context.texts()
    return [texts[i] for i in viewed(lab, f"{spec} press.structure_demotion=0.1", context).view.demoted]


@pytest.mark.parametrize(
    "sample",
    [
        "6f1c2a9e-03bd-4c7f-a1d2-9e8b7c6d5f40",
        "3.14",
        "10:30",
        "1,000",
        "it's",
        "鑫龘靐齉",
        "हिन्दीकृष्णज्ञान",
        "ǅŉḝ",
    ],
)
def test_joiners_and_pieces_of_letters_are_never_demoted(tiny, smollm, sample):
    for lab in (tiny, smollm):
        assert demoted_text(lab, "x" + f"{sample};\n" * 6 + "x") == [";", "\n"] * 6


def test_a_token_must_repeat_and_joiners_count_as_repeats(tiny):
    assert demoted_text(tiny, "a;;;b") == []
    assert demoted_text(tiny, "a;;;b", "knorm press.structure_min_repeats=3") == [";"] * 3
    assert demoted_text(tiny, "a-b-c-d-") == ["-"]


def test_the_ablation_demotes_joiners_too(tiny):
    assert demoted_text(tiny, "aaaa 1-2-3-4-5", "knorm press.structure_joiners=true") == ["-"] * 4
    assert demoted_text(tiny, "aaaa 1-2-3-4-5") == []


def test_prefix_sinks_window_and_question_are_left_alone(tiny):
    def positions(spec):
        return list(viewed(tiny, f"{spec} press.structure_demotion=0.1", "\n" * 10 + "?" * 4).view.demoted)

    assert positions("knorm") == list(range(2, 16))  # the template's newline is token 1
    assert positions("kvzip") == list(range(4, 16))
    assert positions("snapkv press.window_size=3") == list(range(2, 13))
    assert positions("knorm query_aware=true") == list(range(2, 16))
    assert positions(f"kvzip {BARE} press.n_sink=7") == list(range(10, 14))  # three newlines are too few


def test_demotion_never_raises_a_score():
    assert scaled(torch.tensor([-2.0, 0.0, 2.0]), 0.25).tolist() == [-8.0, 0.0, 0.5]


@pytest.mark.parametrize(
    "press", ["kvzip", "kvzip_plus", "knorm", "tova", "expected_attention", "block_keydiff", "kvcompose", "restorekv"]
)
def test_demotion_moves_the_budget(tiny, needs, press):
    context, spec = text(150), f"{press} {needs[press]} ratio=0.7"
    plain = viewed(tiny, spec, context)
    on = viewed(tiny, f"{spec} press.structure_demotion=0.1", context)
    structure = list(on.view.demoted)
    assert on.kept_per_head.sum() == plain.kept_per_head.sum()
    assert mask_of(on)[..., structure].sum() < mask_of(plain)[..., structure].sum()


def test_a_factor_of_0_leaves_the_scorers_own_values_and_any_other_scales_structure_alone(tiny, monkeypatch):
    raw, score = [], Knorm.score
    monkeypatch.setattr(Knorm, "score", lambda *given: raw.append(score(*given)) or raw[-1])
    compressions = spy_on_compressions(monkeypatch)
    tiny.grid([f"knorm {BARE} press.structure_demotion={factor}" for factor in (0, 0.25)], [make_row("ab; " * 6)])
    off, on = (compression.scores for compression in compressions)
    assert torch.equal(off, torch.stack(raw))
    assert torch.equal(on, off * torch.tensor([1, 1, 4, 4] * 6))  # Knorm's scores are negative
    assert tiny.cell("knorm press.structure_min_repeats=9").key == tiny.cell("knorm").key


def test_a_demoted_cell_does_not_alter_the_scores_that_others_share(tiny):
    row = make_row(text(150))
    _, [after] = tiny.grid(["kvzip press.structure_demotion=0.1", "kvzip"], [row])
    assert np.array_equal(mask_of(after), mask_of(tiny.one("kvzip", row)))


@pytest.mark.parametrize("press", ["streaming_llm", "simlayerkv", "decoding_streaming_llm"])
def test_a_press_that_ranks_by_position_refuses_it(tiny, press):
    with pytest.raises(MeaninglessCell, match="ranks by position alone"):
        tiny.cell(f"{press} press.structure_demotion=0.1")
