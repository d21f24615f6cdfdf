"""CUDA's attention kernels against a softmax written out in float64."""

import random
from types import SimpleNamespace

import pytest
import torch

from kvexp.engine.attention import as_bias, attend, attend_fused, merge
from tests.support.runs import DEVICE

# Of the output, as a share of its norm. Logits are summed in float32 whatever the type, so their bound is one for all.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
LOGITS = {"atol": 2e-3, "rtol": 1e-4}


def drawn(seed, dtype, *shapes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]


def written_out(layer, queries, keys, visible):
    logits = queries.double() @ keys[:, None].double().mT * layer.scale
    if layer.softcap:
        logits = (logits / layer.softcap).tanh() * layer.softcap
    return logits.masked_fill(~visible, -torch.inf)


def assert_attends(attended, logits, values):
    expected = logits.softmax(-1) @ values[:, None].double()
    assert (attended.output - expected).norm() <= TOLERANCES[values.dtype] * expected.norm()
    torch.testing.assert_close(attended.lse.double(), logits.logsumexp(-1), **LOGITS)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("n_channels", [8, 20, 64, 96, 128, 256, 512])
@pytest.mark.parametrize("masking", ["none", "causal", "window", "bias", "causal bias", "window bias"])
def test_attention_its_log_sum_exp_and_its_weights(dtype, n_channels, masking):
    for seed, (n_rows, n_keys) in enumerate([(1, 1), (1, 700), (7, 7), (9, 2500), (600, 604), (777, 777)]):
        draw = random.Random(f"{seed} {n_channels} {masking}")
        layer = SimpleNamespace(scale=draw.choice([1, 8]) / n_channels**0.5, softcap=draw.choice([None] * 5 + [3.0]))
        group, window = draw.choice([1, 3, 4]), draw.choice([1, 5, 130]) if "window" in masking else None
        shapes = (n_rows, 2, group, n_channels), (2, n_keys, n_channels), (2, n_keys, n_channels), (2, 1, n_keys)
        queries, keys, values, luck = drawn(seed, dtype, *shapes)
        queries, causal = queries.movedim(0, 2), masking not in ("none", "bias")  # as a network lays them out
        age = (torch.arange(n_keys - n_rows, n_keys)[:, None] - torch.arange(n_keys)).to(DEVICE)
        visible = (age >= 0) & (age < (window or n_keys)) if causal else age < n_keys
        kept = (luck > 0) | (age[0] <= 0)
        bias = as_bias(kept, dtype) if "bias" in masking else None
        logits = written_out(layer, queries, keys, visible if bias is None else (visible & kept)[:, None])

        weights = torch.zeros_like(logits)

        def visit(tile, weights=weights):
            weights[tile.heads, :, tile.rows, tile.keys] = tile.weights * (tile.peak - tile.lse).exp()[..., None]

        attended = attend(layer, queries, keys, values, causal=causal, window=window, bias=bias, visit=visit)
        assert_attends(attended, logits, values)
        torch.testing.assert_close(weights, logits.softmax(-1), atol=1e-6, rtol=2e-3)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("n_channels", [64, 128, 256])
def test_a_part_that_is_wholly_hidden_counts_for_nothing(dtype, n_channels):
    layer = SimpleNamespace(scale=n_channels**-0.5, softcap=None)
    queries, keys, values = drawn(0, dtype, (2, 4, 3, n_channels), *[(2, 400, n_channels)] * 2)
    visible = (torch.arange(400, device=DEVICE) >= 304).expand(2, 1, -1)
    bias = as_bias(visible, dtype)
    parts = [attend(layer, queries, keys[:, p], values[:, p], bias=bias[..., p]) for p in (slice(160), slice(160, 400))]
    assert_attends(merge(*parts), written_out(layer, queries, keys, visible[:, None]), values)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("n_pages", "n_readers", "n_rows", "n_biases"), [(9, 25, 4, 25), (9, 3, 40, 3), (9, 25, 4, 1), (70_000, 2, 3, 2)]
)
def test_pages_under_their_readers(dtype, n_pages, n_readers, n_rows, n_biases):
    """A launch has room for 65,535 pages."""
    layer, page = SimpleNamespace(scale=0.3, softcap=None), (n_pages, 16, 16)
    queries, keys, values, luck = drawn(0, dtype, (n_pages, n_readers, n_rows, 16), page, page, (n_biases, n_pages, 16))
    visible = luck >= luck[..., :1]
    bias, visible = (x.transpose(0, 1)[:, :, None] for x in (as_bias(visible, dtype), visible))
    assert_attends(attend_fused(layer, queries, keys, values, bias), written_out(layer, queries, keys, visible), values)
