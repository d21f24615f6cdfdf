"""The filters against transformers' warpers, and the draws against their probabilities."""

import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvexp.engine.sampling import Sampling
from kvexp.engine.sequence import Sequence
from tests.engine.caches import finish, shared, tokens

SETTINGS = [
    Sampling(0.6, 0.95),
    Sampling(0.6, 0.95, 20),
    Sampling(1.5),
    Sampling(1.0, 1.0, 300),
    Sampling(2.0, 0.3, 9999),
]


def warped(sampling, logits):
    logits = TemperatureLogitsWarper(sampling.temperature)(None, logits)
    logits = TopKLogitsWarper(sampling.top_k)(None, logits) if sampling.top_k else logits
    return (TopPLogitsWarper(sampling.top_p)(None, logits) if sampling.top_p < 1 else logits).softmax(-1)


def filtered(sampling, logits):
    candidates, scaled = sampling.candidates(logits)
    return torch.zeros_like(logits).scatter_(1, candidates, scaled.softmax(-1))


@pytest.mark.parametrize("sampling", SETTINGS)
def test_the_filters_are_transformers(sampling):
    logits = torch.randn(12, 5000, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.5, 8, 12)[:, None]
    for rows in (logits, logits[-1:]):  # flat rows need more candidates than a peaked one
        assert torch.equal(filtered(sampling, rows) > 0, warped(sampling, rows) > 0)
        torch.testing.assert_close(filtered(sampling, rows), warped(sampling, rows))


def test_top_k_keeps_every_tie():
    logits = torch.randint(3, (2, 5000), generator=torch.Generator().manual_seed(0)).float()
    torch.testing.assert_close(filtered(Sampling(top_k=5), logits), warped(Sampling(top_k=5), logits))


@pytest.mark.parametrize("sampling", SETTINGS[:3])
@pytest.mark.parametrize("varied", ["seeds", "steps"])
def test_frequencies(sampling, varied):
    logits, n = torch.randn(1, 30, generator=torch.Generator().manual_seed(1)), 20000
    drawn = sampling.draw(logits.expand(n, -1), **{"seeds": [7] * n, "steps": [7] * n} | {varied: range(n)})
    counts, shares = drawn.bincount(minlength=30), warped(sampling, logits)[0].double()
    assert not counts[shares == 0].any()
    assert chisquare(counts[shares > 0], shares[shares > 0] / shares.sum() * n).pvalue > 0.01


def test_an_answer_depends_on_its_seed_and_not_on_its_batch_or_a_resume(tiny):
    cache = shared(tiny.model, tokens(30), [{}])

    def answers(seeds, sampling=SETTINGS[0], **options):
        sequences = [Sequence(cache, 0, [5], 20, sampling=sampling, seed=seed, **options) for seed in seeds]
        return [sequence.tokens for sequence in finish(tiny.model, sequences)]

    together = answers([1, 2, 2**64 - 1])
    assert len(set(map(tuple, together))) == 3
    assert answers([2]) == answers([2], tokens=together[1][:7]) == together[1:2]
    assert answers([1], Sampling(0.0)) == answers([1], Sampling(1e-6)) == answers([1], None)
