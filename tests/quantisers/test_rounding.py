"""The engine's rounding against the stock model, fed one token at a time."""

import random
import zlib
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from kvexp.engine import forcing, tails
from kvexp.engine.decode import Decoder
from kvexp.engine.rounding import rounded_cache
from kvexp.engine.sequence import Sequence
from kvexp.library.prices import Prices
from kvexp.presses.quantisers import FP8, KIVI
from tests.engine.caches import finish, prefilled, random_masks, shared, tokens
from tests.engine.test_operators import Operators
from tests.quantisers.reference import Blur, Reference
from tests.support.families import FAMILIES
from tests.support.models import save_model
from tests.support.runs import Lab

BLURS = [
    Blur(),
    Blur(scaled=True, exact_layers=1),
    Blur(residual=5),
    Blur(group=4, residual=4),
    Blur(group=3, residual=6, scaled=True, exact_layers=1),
]


def quantised(model, quantiser, context, masks):
    cache = prefilled(model, context)
    members = [cache.replacing({n: cache.layers[n].masked(keep) for n, keep in mask.items()}) for mask in masks]
    return rounded_cache(members, context, quantiser, model.architecture, True)


def expected(reference, model, quantiser, context, mask, sequence, evicts=None):
    """`[answer token, vocabulary]`"""
    fed, rounded = sequence.question + sequence.tokens[:-1], quantiser.rounded_layers(model.architecture)
    return reference.logprobs(quantiser, rounded, context, mask, fed, evicts)[-len(sequence.tokens) :]


def assert_matches(sequence, logprobs):
    first = {token: float(logprobs[0, token]) for token in sequence.first_logprobs}
    assert sequence.first_logprobs == pytest.approx(first, abs=1e-3)
    if sequence.forced:
        assert sequence.nll == pytest.approx(-float(logprobs[range(len(logprobs)), sequence.tokens].sum()), abs=2e-3)
    else:
        assert sequence.tokens == logprobs.argmax(-1).tolist()


@pytest.mark.parametrize("seed", range(2))
def test_a_mixed_batch_sees_what_each_token_would_alone(tiny, reference, seed, monkeypatch):
    monkeypatch.setattr(tails, "PAGE", 16)
    monkeypatch.setattr(forcing, "CHUNK", 7 + 6 * seed)
    model, draw, given = tiny.model, random.Random(seed), {}
    for quantiser in BLURS:
        context = tokens(draw.choice([2, 23, 40]), draw.random())
        masks = [random_masks(model, len(context), draw.getrandbits(30)) for _ in range(1 + (not quantiser.residual))]
        cache = quantised(model, quantiser, context, masks)
        for forced in (False, True):
            member, question = draw.randrange(len(masks)), tokens(draw.choice([1, 9]), draw.random())
            sequence = Sequence(cache, member, question, 12, tokens=tokens(14) * forced, forced=forced)
            given[sequence] = quantiser, context, masks[member]
    plain = [Sequence(shared(model, tokens(30), [{}]), 0, [5], 12) for _ in range(2)]
    decoder, waiting = Decoder(model), draw.sample([*given, plain[0]], len(given) + 1)
    while waiting or decoder.live:
        if waiting and (not decoder.live or draw.random() < 0.4):
            decoder.admit([waiting.pop() for _ in range(draw.randint(1, len(waiting)))])
        else:
            decoder.step()
    assert decoder.nbytes == 0 and plain[0].tokens == finish(model, plain[1:])[0].tokens
    for sequence, case in given.items():
        assert_matches(sequence, expected(reference, model, *case, sequence))


@pytest.mark.parametrize("quantiser", BLURS[::3])
def test_drafts_and_resumes_change_no_token(tiny, quantiser):
    model, context = tiny.model, tokens(50)
    cache, decoder = quantised(model, quantiser, context, [random_masks(model, 50, 3)]), Decoder(model)
    decoder.drafter = None
    [plain] = finish(model, [Sequence(cache, 0, [5, 6], 40)], decoder)
    # The drafts are the answer with every seventh token wrong, so that some are cut short.
    cache.text = "".join(chr(token + (place % 7 == 6)) for place, token in enumerate(plain.tokens))
    before = model.forward_passes
    [drafted] = finish(model, [Sequence(cache, 0, [5, 6], 40)])
    assert model.forward_passes - before < 0.8 * len(plain.tokens)
    [resumed] = finish(model, [Sequence(cache, 0, [5, 6], 40, tokens=plain.tokens[:17])])
    assert drafted.tokens == resumed.tokens == plain.tokens and len(plain.tokens) == 40


def evicts(position, layer, head, origin):
    """After every fifth token, a quarter of the pairs: exact ones and rounded ones alike."""
    return position % 5 == 0 and zlib.crc32(bytes([position, layer, head, origin])) % 4 == 0


@dataclass(frozen=True)
class Scripted:
    hides: bool
    room = 1

    @property
    def kind(self):
        return self

    def after_pass(self, evictors, fed, caches):
        for _, some in caches.split(s.position if s.position % 5 == 0 else None for s in caches.sequences):
            end, count = some.sequences[0].position, len(some.sequences)
            gone = torch.from_numpy(np.vectorize(evicts)(end, *np.indices((3, 2, end))))[:, None].repeat(1, count, 1, 1)
            gone = gone.to(caches.group.tails.bias.device)
            if self.hides:
                some.hide([0] * count, gone)
            else:
                some.rewrite(lambda n, p, gone=gone: p.masked(p.keep & ~gone[n].flatten(0, 1).gather(1, p.origins)))


@pytest.mark.parametrize("hides", [False, True])
def test_nothing_is_rounded_twice_after_an_eviction(tiny, reference, hides):
    model, context, mask = tiny.model, tokens(21), random_masks(tiny.model, 21, 2)
    caches = {quantiser: quantised(model, quantiser, context, [mask]) for quantiser in BLURS[1:]}
    options = {"evictor": Scripted(hides), "tokens": tokens(22, 1), "forced": True}
    sequences = [Sequence(cache, 0, [5], 22, **options) for cache in [*caches.values(), shared(model, context, [mask])]]
    finish(model, sequences)
    for (quantiser, cache), sequence in zip(caches.items(), sequences, strict=False):
        assert_matches(sequence, expected(reference, model, quantiser, context, mask, sequence, evicts))
        exact_layers = ~cache.rounding.rounds * 64.0
        prices = Prices.of(model, quantiser, cache.rounding, np.full(3, 64.0), 1.0)
        others = prices.scale_bytes + sequence.tallies[-1].pairs @ exact_layers
        assert prices.most(sequence.tallies[-1:]) == reference.nbytes() + others


@pytest.mark.parametrize("family", ["gemma3", "phi3 longrope", "qwen3_next", "gemma4, shared layers"])
def test_windows_long_rope_recurrent_and_shared_layers(family, tmp_path):
    folder = save_model(tmp_path, FAMILIES[family][0], **FAMILIES[family][1])
    model, reference, context = Lab(folder).model.for_length(80), Reference(folder), tokens(70)
    mask = random_masks(model, 70, 1)
    given = {q: Sequence(quantised(model, q, context, [mask]), 0, tokens(7, 1), 8) for q in BLURS[::3]}
    finish(model, list(given.values()))
    for quantiser, sequence in given.items():
        assert_matches(sequence, expected(reference, model, quantiser, context, mask, sequence))


@pytest.mark.parametrize("quantiser", [FP8(), KIVI(group_size=4, residual=4)])
def test_operators_do_not_grow_with_the_contexts(tiny, quantiser, monkeypatch):
    monkeypatch.setattr(tiny.model, "end_tokens", frozenset())
    most = []
    for n_contexts in (1, 12):
        decoder, counts = Decoder(tiny.model), []
        decoder.drafter = None
        caches = [quantised(tiny.model, quantiser, tokens(40 - n, n), [{}]) for n in range(n_contexts)]
        decoder.admit([Sequence(cache, 0, [5, 6], 99) for cache in caches])
        for _ in range(5):
            with Operators() as operators:
                decoder.step()
            counts.append(operators.count)
        most.append(max(counts[1:]))
    assert most[1] <= 1.1 * most[0]
