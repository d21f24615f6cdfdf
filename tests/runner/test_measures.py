"""Fidelity, token classes and costs, against the stock model and counts made from the masks."""

import numpy as np
import pytest
import torch

from kvexp.results.store.records import TOKEN_CLASSES
from tests.support.naive import Naive
from tests.support.runs import make_row, mask_of, text


def test_fidelity_is_the_divergence_along_the_uncompressed_answer(tiny, tiny_folder):
    naive, row = Naive(tiny_folder), make_row(text(90), max_new_tokens=8)
    specs = ["no_press fidelity=true", "adakv_snapkv press.window_size=4 fidelity=true", "knorm fidelity=true"]
    prompt = tiny.prompt("no_press", row)
    answer, _ = naive.answer(prompt, {})
    tokens = [*prompt.context.tokens, *prompt.question, *answer[:-1]]
    whole = naive.logits(tokens)[-len(answer) :].log_softmax(-1)
    for spec, [result] in zip(specs, tiny.grid(specs, [row]), strict=True):
        cut = naive.masked_logits(tokens, dict(enumerate(mask_of(result))))[-len(answer) :].log_softmax(-1)
        assert result.kl == pytest.approx(float((whole.exp() * (whole - cut)).sum(-1).mean()), abs=1e-3)
        assert result.top1 == pytest.approx(float((cut.argmax(-1) == torch.tensor(answer)).float().mean()))
        assert result.prediction == tiny.one(spec.replace("true", "false"), row).prediction
    assert result.kl > 0.01


def test_where_the_budget_goes(tiny):
    context = "Rope: 3.14, ropes!"
    classes = "tt" + "wwwwpsnjnnpswwwwwp"  # the template, then one letter for each byte
    result = tiny.one("keydiff ratio=0.4", make_row(context, answers=("rope",)))
    share, usage = mask_of(result).mean(1), result.usage
    names = dict(zip("wnpsjt", TOKEN_CLASSES, strict=True))
    for column, letter in enumerate(names):
        members = np.array(list(classes)) == letter
        assert usage.class_tokens[column] == members.sum()
        np.testing.assert_allclose(usage.class_kept[:, column], share[:, members].sum(1))
    np.testing.assert_allclose(usage.position_kept, share.mean(0).reshape(10, 2).sum(1), rtol=1e-6)
    assert (usage.answer_tokens, usage.answer_kept) == (4, pytest.approx(share.mean(0)[2:6].sum()))
    assert result.achieved_ratio == pytest.approx(1 - share.mean())
    assert result.cache_bytes == mask_of(result).sum() * 2 * 8 * 4


def test_only_cells_that_replay_are_charged_for_it(tiny):
    [plain], [replaying] = tiny.grid(["knorm", "kvzip"], [make_row(text(60))])
    assert plain.seconds["replay"] == 0 < replaying.seconds["replay"]
    assert plain.seconds["prefill"] == replaying.seconds["prefill"] > 0
