"""Attention Matching, against its formulas written out with whole matrices."""

import math
from dataclasses import replace

import pytest
import torch

from kvexp.engine.cache import Pairs
from kvexp.presses import Budget, Transform
from kvexp.presses.catalog import build_press
from kvexp.presses.scorers.kvzip import QueryReader
from kvexp.presses.scoring import score_context
from kvexp.presses.transforms import AttentionMatching
from tests.support.naive import Naive
from tests.support.prompts import context_tokens
from tests.support.runs import make_row, mask_of, settings_for, text

ROW = make_row(text(120))


@pytest.fixture(scope="module")
def prefilled(tiny):
    return score_context(tiny.model, context_tokens(tiny, ROW))


def compress(prefilled, ratio, *options):
    return build_press(settings_for("attention_matching", *options).press).compress(prefilled, Budget(ratio))


def test_keeping_every_key_changes_nothing(prefilled):
    """Beside one that no query attends to, so that the fit runs."""
    layer, queries = prefilled.context.layers[1], QueryReader().queries(prefilled.context)[1].clone()
    queries[..., 0] = 1
    unseen = torch.zeros(2, 1, 8).index_fill(2, torch.tensor(0), -1e3)
    pairs = Pairs.whole(torch.cat([layer.keys, unseen], 1), torch.cat([layer.values, unseen], 1))
    fitted = AttentionMatching().fit(layer, queries, pairs.masked(pairs.origins < layer.n_tokens))
    torch.testing.assert_close(fitted.values, layer.values, atol=1e-3, rtol=0)
    assert fitted.bias.abs().max() < 1e-3
    assert compress(prefilled, 0).cache.layers[1].values is layer.values


def test_two_equal_keys_become_one_with_twice_the_weight_and_their_mean_value(prefilled):
    layer, queries = prefilled.context.layers[1], QueryReader().queries(prefilled.context)[1]
    pairs = Pairs.whole(layer.keys[:, [5, 9, 9]], layer.values[:, [5, 9, 20]])
    fitted = AttentionMatching().fit(layer, queries, pairs.masked(pairs.origins < 2))
    torch.testing.assert_close(fitted.bias, torch.tensor([[0, math.log(2)]] * 2), atol=1e-3, rtol=0)
    expected = torch.stack([layer.values[:, 5], layer.values[:, [9, 20]].mean(1)], 1)
    torch.testing.assert_close(fitted.values, expected, atol=2e-3, rtol=0)


def test_it_follows_the_formulas(prefilled, monkeypatch):
    monkeypatch.setattr("kvexp.presses.scorers.matching.CPU_TILE", 1)  # several blocks of queries
    compression = compress(prefilled, 0.9, "press.ridge=1e-8", "press.chunk_size=50")
    layer, fitted = prefilled.context.layers[2], compression.cache.layers[2]
    queries = QueryReader(chunk_size=50).queries(prefilled.context)[2][0].double()
    logits = queries @ layer.keys[0].double().T / 8**0.5
    weights, attention = (logits - logits.amax(1, keepdim=True)).exp(), logits.softmax(1)
    kept = attention.square().mean(0).topk(12).indices.sort().values
    assert fitted.origins[0].tolist() == kept.tolist() and len(queries) > 256

    own, mass = weights[:, kept], weights.sum(1, keepdim=True)
    weight = torch.linalg.lstsq(own, mass).solution.clamp(math.exp(-3), math.exp(3))
    for _ in range(2):
        step = own.T @ (own @ weight - mass) / torch.linalg.matrix_norm(own, 2) ** 2
        weight = (weight - step).clamp(math.exp(-3), math.exp(3))
    shares = (logits[:, kept] + weight.log().T).softmax(1)
    values = torch.linalg.lstsq(shares, attention @ layer.values[0].double()).solution
    torch.testing.assert_close(fitted.bias[0], weight.log()[:, 0].float(), atol=1e-3, rtol=0)
    torch.testing.assert_close(fitted.values[0], values.float(), atol=1e-3, rtol=0)


def test_the_queries_are_limited_at_even_steps(prefilled):
    every, some = (QueryReader(chunk_size=50, max_queries=n).queries(prefilled.context)[0] for n in (10**6, 100))
    places = [(every[0] == query).all(1).nonzero()[-1, 0] for query in some[0]]
    assert some.shape[1] == 100 and max(places) == every.shape[1] - 1


class Biased(Transform):
    def apply(self, cache, prefilled, budget):
        return replace(cache, layers=tuple(replace(pairs, bias=2 * pairs.origins.sin()) for pairs in cache.layers))


def test_a_bias_joins_the_logits_of_its_keys(tiny, tiny_folder):
    result, prompt = tiny.one(f"no_press press.transform={__name__}.Biased", ROW), tiny.prompt("no_press", ROW)
    tokens, n_context = [*prompt.context.tokens, *prompt.question], len(prompt.context.tokens)
    mask = torch.full((len(tokens), len(tokens)), -1e30).triu(1)
    mask[n_context:, :n_context] = 2 * torch.arange(n_context).sin()
    logits = Naive(tiny_folder).network(torch.tensor([tokens]), attention_mask=mask[None, None]).logits[0, -1].detach()
    for token, logprob in result.first_token_logprobs.items():
        assert logprob == pytest.approx(float(logits.log_softmax(-1)[token]), abs=1e-3)


def test_it_shares_kvzips_replay_and_its_bias_counts_in_the_bytes(tiny):
    row = replace(ROW, max_new_tokens=1)

    def run(*specs):
        before = tiny.model.forward_passes
        return [result for [result] in tiny.grid(specs, [row])], tiny.model.forward_passes - before

    own = ["attention_matching", "attention_matching ratio=0.8", "attention_matching press.structure_demotion=0.1"]
    (plain, _, demoted, knorm, *_), passes = run(*own, "knorm", "kvzip_plus", "kvzip")
    assert passes == run("kvzip", "knorm")[1]
    assert plain.cache_bytes == knorm.cache_bytes + 4 * plain.kept_per_head.sum()
    assert (mask_of(demoted) != mask_of(plain)).any() and demoted.cache_bytes == plain.cache_bytes
