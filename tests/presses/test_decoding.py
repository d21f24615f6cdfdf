"""Eviction while decoding, against the stock model with a mask that changes from step to step."""

import numpy as np
import pytest
import torch

from kvexp.presses import Scorer
from tests.support.naive import Naive
from tests.support.runs import make_row, mask_of, text

ROW = make_row(text(40, 3), max_new_tokens=14)
SEEN = []


class Watcher(Scorer):
    def score(self, layer):
        SEEN.append(layer)
        return layer.keys.norm(dim=-1)


def test_streaming_equals_a_naive_moving_mask(tiny, tiny_folder):
    spec, naive = "decoding_streaming_llm press.compression_interval=3 press.target_size=12", Naive(tiny_folder)
    prompt, result = tiny.prompt(spec, ROW), tiny.one(spec, ROW)
    tokens, answer = [*prompt.context.tokens, *prompt.question], []
    hidden = torch.zeros(2, 100, 100, dtype=torch.bool)
    for n_passes in range(1, result.generated_tokens + 1):
        end = len(tokens + answer)
        answer.append(int(naive.logits(tokens + answer, dict.fromkeys(range(3), hidden[:, :end, :end]))[-1].argmax()))
        if n_passes % 3 == 0:
            hidden[:, end:, 4 : end - 8] = True
    assert result.generated_tokens == 14 and result.prediction == tiny.source.prompter.decode(answer)
    assert result.prediction != tiny.one("no_press", ROW).prediction
    assert (result.kept_per_head == 12 + 14 % 3).all()
    assert (mask_of(result) == (np.arange(42) < 4)).all()


@pytest.mark.parametrize("first", ["", "press.scorer=KeyDiff press.allocator=AdaKV"])
def test_scorers_see_tokens_in_time_order_at_their_true_positions(tiny, first):
    SEEN.clear()
    watcher = f"press.while_decoding.scorer={__name__}.Watcher press.compression_interval=3 press.target_size=12"
    tiny.one(f"decoding_knorm {watcher} {first}", ROW)
    assert len({layer.next_position for layer in SEEN}) == 4
    for layer in SEEN:
        assert (layer.positions.diff() > 0).all() and (layer.positions[:, -1] == layer.next_position - 1).all()
        assert (layer.query_positions.diff() == 1).all() and layer.query_positions[0, -1] == layer.next_position - 1
    # A first-layer key depends on its token and position alone.
    last = next(layer for layer in reversed(SEEN) if layer.number == 0)
    first_seen = next(layer for layer in SEEN if layer.number == 0 and layer.heads == last.heads)
    old = torch.isin(last.positions[0], first_seen.positions[0])
    assert torch.equal(last.keys[0, old], first_seen.keys[0, torch.isin(first_seen.positions[0], last.positions[0])])


def test_adakv_really_shrinks_the_cache(tiny):
    spec = "decoding_adakv_snapkv press.window_size=2 press.compression_interval=2 press.target_size=12"
    counts = tiny.one(spec, ROW).kept_per_head
    assert counts.sum(1).tolist() == [24] * 3 and counts.std() > 0


def test_a_target_ratio_counts_every_token_seen(tiny):
    spec = "decoding_knorm press.compression_interval=1 press.target_compression_ratio=0.75"
    result, prompt = tiny.one(spec, ROW), tiny.prompt(spec, ROW)
    assert (result.kept_per_head == (42 + len(prompt.question) + result.generated_tokens - 1) // 4).all()
