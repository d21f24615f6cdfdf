"""Scorers in kvpress's signature, written here, against the built-in ones that compute the same."""

from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from kvexp.config import PressSettings
from kvexp.errors import KvexpError
from kvexp.presses import Budget
from kvexp.presses.catalog import build_press
from kvexp.presses.identity import users_code
from kvexp.presses.scorers import ObservedAttention
from kvexp.presses.scoring import score_context
from tests.support.prompts import context_tokens
from tests.support.runs import assert_same, make_row, mask_of, text

ROW = make_row(text(90))


@dataclass
class LastQuery:
    """TOVA, from the module and the hidden states."""

    compression_ratio: float = 0.0
    sign: int = 1
    calls: ClassVar[list] = []

    def score(self, module, hidden_states, keys, values, attentions, kwargs):
        self.calls.append(module.layer_idx)
        queries = module.q_proj(hidden_states).unflatten(2, (-1, module.head_dim)).transpose(1, 2)
        last = apply_rotary_pos_emb(queries, queries, *kwargs["position_embeddings"])[0][:, :, -1:]
        logits = last @ keys.repeat_interleave(module.num_key_value_groups, 1).mT * module.scaling
        scores = self.sign * logits.softmax(-1).mean(1)
        scores[..., -1] = 2
        return scores.expand(keys.shape[:3])


class Observed:
    def post_init_from_model(self, model):
        self.n_heads = model.config.num_key_value_heads

    def score(self, module, hidden_states, keys, values, attentions, kwargs):
        assert attentions is not None
        return (attentions.sum(2) / torch.arange(keys.shape[2], 0, -1)).unflatten(1, (self.n_heads, -1)).mean(2)


@dataclass
class MarksTheMiddle:
    compression_ratio: float = 0.0

    def score(self, module, hidden_states, keys, values, attentions, kwargs):
        scores, n_kept = torch.zeros(keys.shape[:3]), int(keys.shape[2] * (1 - self.compression_ratio))
        scores[..., 10 : 10 + n_kept] = 1
        return scores


def test_in_a_preset_with_its_options_and_once_for_all_ratios(tiny):
    own = f"knorm press.scorer={__name__}.LastQuery"
    LastQuery.calls.clear()
    specs = [own, f"{own} ratio=0.8 press.allocator=AdaKV", f"{own} press.sign=-1", "tova"]
    [half], _, [opposite], [tova] = tiny.grid(specs, [ROW])
    assert LastQuery.calls == [0, 0, 1, 1, 2, 2]
    assert_same(half, tova)
    assert (mask_of(opposite) & mask_of(half)).sum(2).max() == 1
    assert all("test_kvpress_scorers.py" in " ".join(code.files) for code in [next(users_code(tiny.cell(own).press))])
    for option in ("compression_ratio=0.5", "sing=1"):
        with pytest.raises(KvexpError, match=r"is not an option of this press, which has \['sign'\]"):
            tiny.cell(f"{own} press.{option}")


def test_as_an_object_that_may_change(tiny):
    prefilled, own = score_context(tiny.model, context_tokens(tiny, ROW), (), True, True), LastQuery(0.3)

    def scores(scorer):
        return build_press(PressSettings(scorer=scorer)).compress(prefilled, Budget(0.5)).scores

    LastQuery.calls.clear()
    first = scores(own)
    assert torch.equal(scores(LastQuery(0.6)), first) and len(LastQuery.calls) == 3
    own.sign = -1
    assert torch.equal(scores(own)[..., :-1], -first[..., :-1]) and own.compression_ratio == 0.3
    torch.testing.assert_close(scores(Observed()), scores(ObservedAttention()))


def test_one_that_reads_its_ratio_is_given_the_cells(tiny):
    specs = [f"knorm press.scorer={__name__}.MarksTheMiddle ratio={ratio}" for ratio in (0.5, 0.75)]
    for [result], n_kept in zip(tiny.grid(specs, [ROW]), (46, 23), strict=True):
        assert mask_of(result)[..., 10 : 10 + n_kept].all() and result.kept_per_head.max() == n_kept
