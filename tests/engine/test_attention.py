"""The kernels against a softmax written out."""

import random
from dataclasses import replace

import pytest
import torch

from kvexp.engine.attention import as_bias, attend, merge


@pytest.mark.parametrize("seed", range(24))
def test_attention_and_its_log_sum_exp(tiny, seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    architecture = replace(tiny.model.architecture.layers[0], softcap=draw.choice([None, None, 3.0]))
    n_keys = draw.choice([1, 7, 200, 700])
    n_rows, causal = draw.choice([1, n_keys, draw.randint(1, n_keys)]), draw.random() < 0.5
    window = draw.choice([None, 5]) if causal else None
    queries = torch.randn(2, 3, n_rows, 8, generator=generator) * draw.choice([1, 30])
    keys, values = torch.randn(2, 2, n_keys, 8, generator=generator)

    age = torch.arange(n_keys - n_rows, n_keys)[:, None] - torch.arange(n_keys)
    visible = ((age >= 0) & (age < (window or n_keys))).expand(2, -1, -1)
    if not causal:
        visible = (torch.rand(2, n_rows, n_keys, generator=generator) < 0.3) | (age == 0)
    logits = queries.double() @ keys[:, None].double().mT * architecture.scale
    if architecture.softcap:
        logits = (logits / 3).tanh() * 3
    logits = logits.masked_fill(~visible[:, None], -torch.inf)

    bias = None if causal else as_bias(visible, torch.float32)
    results = [attend(architecture, queries, keys, values, causal=causal, window=window, bias=bias)]
    if not causal:  # in two parts, of which one may be empty or wholly hidden
        cut = draw.randint(0, min(3, n_keys))
        parts = slice(0, cut), slice(cut, None)
        results.append(
            merge(*(attend(architecture, queries, keys[:, p], values[:, p], bias=bias[..., p]) for p in parts))
        )
    for output, lse in results:
        torch.testing.assert_close(output.double(), logits.softmax(-1) @ values[:, None].double(), atol=2e-4, rtol=0)
        torch.testing.assert_close(lse.double(), logits.logsumexp(-1), atol=2e-4, rtol=0)


def test_a_causal_tile_fits_in_the_memory_of_one_before_it(tiny):
    """Tiles that grow made the process's memory quadratic in the context."""
    queries, (keys, values), widths = torch.randn(1, 2, 1000, 8), torch.randn(2, 1, 1000, 8), []
    attend(tiny.model.architecture, queries, keys, values, causal=True, visit=lambda t: widths.append(t.keys.stop))
    assert len(widths) > 2 and widths == sorted(widths, reverse=True)
