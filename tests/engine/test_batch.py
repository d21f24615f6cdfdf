"""The paged batch against the stock model under masks."""

import math
import random

import pytest
import torch

from kvexp.engine import forcing, tails
from kvexp.engine.decode import Decoder
from kvexp.engine.pages import SharedCache
from kvexp.engine.sequence import Sequence
from tests.engine.caches import finish, prefilled, random_masks, shared, tokens
from tests.support.models import save_model
from tests.support.naive import Naive
from tests.support.runs import Lab

SLIDING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}


@pytest.fixture(scope="module", params=["llama", "gemma2"])
def pair(request, tiny, naive, tmp_path_factory):
    if request.param == "llama":
        return tiny.model, naive
    folder = save_model(tmp_path_factory.mktemp("sliding"), "gemma2", attn_logit_softcapping=2.0, **SLIDING)
    return Lab(folder).model, Naive(folder)


def stock_logprobs(naive, context, mask, sequence):
    """`[answer token, vocabulary]`"""
    logits = naive.masked_logits(context + sequence.question + sequence.tokens[:-1], mask)
    return logits[-len(sequence.tokens) :].log_softmax(-1)


@pytest.mark.parametrize("seed", range(4))
def test_sequences_that_come_and_go_get_the_stock_models_answers(pair, seed, monkeypatch):
    monkeypatch.setattr(tails, "PAGE", 16)
    monkeypatch.setattr(forcing, "CHUNK", 20)
    (model, naive), draw, given = pair, random.Random(seed), {}
    for length in (draw.randint(520, 600), draw.randint(1, 5), draw.randint(10, 200)):
        context = tokens(length, draw.random())
        masks = [random_masks(model, length, draw.getrandbits(30)) for _ in range(draw.choice([1, 3]))]
        cache = shared(model, context, masks)
        for _ in range(draw.choice([1, 2, 6])):
            member, question = draw.randrange(len(masks)), tokens(draw.choice([1, 7, 50]), draw.random())
            given[Sequence(cache, member, question, draw.randint(1, 40))] = context, masks[member]
    decoder, waiting = Decoder(model), draw.sample(list(given), len(given))
    while waiting or decoder.live:
        if waiting and (not decoder.live or draw.random() < 0.2):
            decoder.admit([waiting.pop() for _ in range(draw.randint(1, len(waiting)))])
        else:
            decoder.step()
    assert decoder.nbytes == 0
    for sequence, (context, mask) in given.items():
        logprobs = stock_logprobs(naive, context, mask, sequence)
        assert sequence.tokens == logprobs.argmax(-1).tolist()
        assert len(sequence.tokens) == sequence.max_new_tokens or sequence.tokens[-1] in model.end_tokens
        assert sequence.first_logprobs == pytest.approx(
            {t: float(logprobs[0, t]) for t in sequence.first_logprobs}, abs=1e-3
        )


def test_forced_answers_are_measured_in_one_pass(tiny, naive):
    context, question, answer = tokens(60), tokens(5, 1), tokens(200, 2)
    masks = [{}, random_masks(tiny.model, 60, 0)]
    cache = shared(tiny.model, context, masks)
    leader = Sequence(cache, 0, question, 200, tokens=answer, forced=True)
    follower = Sequence(cache, 1, question, 200, leader=leader, tokens=answer, forced=True)
    before = tiny.model.forward_passes
    assert set(Decoder(tiny.model).admit([follower, leader])) == {leader, follower}
    assert tiny.model.forward_passes - before == 2
    whole, masked = (stock_logprobs(naive, context, mask, leader) for mask in masks)
    assert [leader.nll, follower.nll] == pytest.approx(
        [-float(x[range(200), answer].sum()) for x in (whole, masked)], rel=1e-5
    )
    assert follower.divergence == pytest.approx(float((whole.exp() * (whole - masked)).sum()), rel=1e-3)
    assert follower.agreements == (whole.argmax(-1) == masked.argmax(-1)).sum() < 200


def test_a_bias_of_log_2_counts_a_key_twice(tiny):
    cache = prefilled(tiny.model, tokens(30))
    bias = torch.where(torch.arange(30) < 9, math.log(2), 0).expand(2, -1).to(tiny.model.device)
    doubled = cache.replacing(
        {n: pairs.map(lambda x: x[:, :9]).followed_by(pairs) for n, pairs in enumerate(cache.layers)}
    )
    biased = cache.replacing({n: type(pairs)(**vars(pairs) | {"bias": bias}) for n, pairs in enumerate(cache.layers)})
    plain, first, second = finish(
        tiny.model, [Sequence(SharedCache([c]), 0, [5, 6], 8) for c in (cache, doubled, biased)]
    )
    assert first.tokens == second.tokens
    assert first.first_logprobs == pytest.approx(second.first_logprobs, abs=1e-4) != plain.first_logprobs


def test_a_sequence_with_nan_fails_alone(tiny):
    context = tokens(40)
    values = torch.full((2, 40, 8), torch.nan, device=tiny.model.device)
    broken = shared(tiny.model, context, [random_masks(tiny.model, 40, 1)], values=values)
    sound = shared(tiny.model, context, [random_masks(tiny.model, 40, 1)])
    [alone] = finish(tiny.model, [Sequence(sound, 0, [5], 9)])
    decoder, failing, beside = Decoder(tiny.model), Sequence(broken, 0, tokens(12), 9), Sequence(sound, 0, [5], 9)
    assert decoder.admit([beside, failing]) == [failing] and "not finite" in str(failing.error)
    [after] = finish(tiny.model, [Sequence(sound, 0, [5], 9)], decoder)
    assert alone.tokens == beside.tokens == after.tokens


def test_drafts_save_steps_and_change_no_token(tiny):
    cache, steps, answers = shared(tiny.model, tokens(50), [{}]), [], []
    for drafting in (False, True):
        # The second run finds the first one's answer in its text, as a copied answer would.
        cache.text = "".join(map(chr, answers[0])) if drafting else ""
        decoder, before = Decoder(tiny.model), tiny.model.forward_passes
        decoder.drafter = decoder.drafter if drafting else None
        answers.append(finish(tiny.model, [Sequence(cache, 0, [5, 6], 60)], decoder)[0].tokens)
        steps.append(tiny.model.forward_passes - before)
    assert answers[0] == answers[1] and steps[0] == len(answers[0]) > 3 * steps[1]
