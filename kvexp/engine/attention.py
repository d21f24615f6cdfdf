"""Attention that also returns its log-sum-exp, so that parts computed separately can be merged exactly.

Queries are `[head, group, row, channel]`. Everything along `group` shares one mask; `row` is the axis along which
masks differ (positions in a prefill, sequences in a batch). Keys and values are `[head, key, channel]`.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kvexp.models.architecture import Architecture
from kvexp.models.linear import has_onednn, product

LOG2_E = math.log2(math.e)
CPU_TILE = 3 * 2**19  # logits; about what the cores' caches hold
GPU_TILE = 2**27
CAUSAL_ROWS = 192  # taller tiles waste work above the diagonal


class Attended(NamedTuple):
    output: Tensor  # [head, group, row, channel]
    lse: Tensor  # [head, group, row], float32


class Tile(NamedTuple):
    """Some rows of the attention matrix: `weights * exp(peak)` are the exponentials of their logits."""

    heads: slice
    rows: slice
    keys: slice
    weights: Tensor  # [head, group, row, key]; a visitor may overwrite it
    peak: Tensor  # [head, group, row]
    lse: Tensor  # [head, group, row]


def hidden_logit(dtype: torch.dtype) -> float:
    """Finite, because a row of minus infinities gives NaN in some kernels and a log-sum-exp of 0 in others."""
    return -3e4 if dtype == torch.float16 else -1e30


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    # CUDA's fused kernel wants rows that start at multiples of 16.
    n_keys = visible.shape[-1]
    bias = torch.zeros(*visible.shape[:-1], n_keys + -n_keys % 16, dtype=dtype, device=visible.device)
    return bias[..., :n_keys].masked_fill_(~visible, hidden_logit(dtype))


def attend(
    architecture: Architecture,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    bias: Tensor | None = None,
    visit: Callable[[Tile], None] | None = None,
) -> Attended:
    """With `causal`, the last row is the last key. `bias` broadcasts against `[head, row, key]`."""
    _, group, n_rows, _ = queries.shape
    n_keys = keys.shape[1]
    if n_keys == 0:
        return Attended(torch.zeros_like(queries), torch.full(queries.shape[:-1], -1e30, device=queries.device))
    if window is not None and window >= n_keys:
        window = None
    if visit is None and architecture.softcap is None and window is None and (not causal or n_rows == n_keys):
        if n_rows == 1 and group > 1:  # the fused kernels read the keys once per group, so use their rows
            output, lse = attend(architecture, queries.transpose(1, 2), keys, values, bias=bias)
            return Attended(output.transpose(1, 2), lse.transpose(1, 2))
        mask = None if bias is None else bias[:, None]
        if queries.is_cuda:
            return _fused_cuda(queries, keys, values, causal, mask, architecture.scale)
        if queries.is_cpu and not (has_onednn(queries) and _fills_tiles(group * n_rows, n_keys)):
            return Attended(
                *torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                    queries, keys[:, None], values[:, None], 0.0, causal, attn_mask=mask, scale=architecture.scale
                )
            )
    return _tiled(architecture, queries, keys, values, causal, window, bias, visit)


def attend_causally(
    architecture: Architecture, queries: Tensor, keys: Tensor, values: Tensor, window: int | None
) -> Tensor:
    """A prefill's attention. It needs no log-sum-exp, which frees CUDA to use its fastest kernel."""
    if queries.is_cuda and architecture.softcap is None and (window is None or window >= keys.shape[1]):
        keys, values = (x[:, None].expand_as(queries) for x in (keys, values))
        return torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=architecture.scale
        )
    return attend(architecture, queries, keys, values, causal=True, window=window).output


def merge(first: Attended, second: Attended) -> Attended:
    """Attention over the union of two sets of keys."""
    share = torch.sigmoid(second.lse - first.lse)[..., None]
    output = torch.lerp(first.output.float(), second.output.float(), share)
    return Attended(output.to(first.output.dtype), torch.logaddexp(first.lse, second.lse))


def logits(architecture: Architecture, queries: Tensor, keys: Tensor, factor: float = 1.0) -> Tensor:
    """`[head, group, row, key]` in float32, times `factor`."""
    cap = architecture.softcap
    scaled = queries.float() * (architecture.scale * (factor if cap is None else 1 / cap))
    result = product(scaled.flatten(1, 2), keys.float()).unflatten(1, queries.shape[1:3])
    return result if cap is None else result.tanh() * (cap * factor)


def _fills_tiles(n_queries: int, n_keys: int) -> bool:
    """Whether one head has enough work to repay a Python call of its own."""
    return n_queries >= 16 and n_keys >= 192 and n_queries * n_keys >= 2**15


def _fused_cuda(
    queries: Tensor, keys: Tensor, values: Tensor, causal: bool, mask: Tensor | None, scale: float
) -> Attended:
    n_heads, group, n_rows, _ = queries.shape
    keys, values = (x[:, None].expand(-1, group, -1, -1) for x in (keys, values))
    if mask is not None:
        mask = mask.expand(n_heads, group, n_rows, -1)
    output, lse, _, _ = torch.ops.aten._scaled_dot_product_efficient_attention(
        queries, keys, values, mask, True, 0.0, causal, scale=scale
    )
    return Attended(output, lse[..., :n_rows])  # the kernel pads it


def _tiles(queries: Tensor, n_keys: int, causal: bool) -> Iterator[tuple[slice, slice]]:
    n_heads, group, n_rows, _ = queries.shape
    heads = 1 if queries.is_cpu and _fills_tiles(group * n_rows, n_keys) else n_heads
    rows = max(1, (CPU_TILE if queries.is_cpu else GPU_TILE) // (heads * group * n_keys), 192 // group)
    if causal and queries.is_cpu:
        rows = min(rows, CAUSAL_ROWS)
    for head in range(0, n_heads, heads):
        # Widest first: if each causal tile outgrew the last, malloc could reuse none, and would hold the whole matrix.
        for row in reversed(range(0, n_rows, rows)):
            yield slice(head, head + heads), slice(row, min(row + rows, n_rows))


def _tiled(
    architecture: Architecture,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    causal: bool,
    window: int | None,
    bias: Tensor | None,
    visit: Callable[[Tile], None] | None,
) -> Attended:
    n_heads, _, n_rows, _ = queries.shape
    n_keys, device = keys.shape[1], queries.device
    keys, values = keys.float().contiguous(), values.float().contiguous()
    output = torch.empty_like(queries)
    peaks, totals = torch.empty(2, *queries.shape[:-1], 1, device=device)
    future = None
    for heads, rows in _tiles(queries, n_keys, causal):
        height = rows.stop - rows.start
        stop = n_keys - n_rows + rows.stop if causal else n_keys
        seen = slice(0 if window is None else max(0, stop - height - window + 1), stop)
        # Base 2, because torch's exp2 is several times faster than its exp.
        weights = logits(architecture, queries[heads, :, rows], keys[heads, seen], LOG2_E)
        if causal:
            if future is None or len(future) < height:
                future = torch.full((height, height), -math.inf, device=device).triu_(1)
            weights[..., -height:].add_(future[:height, :height])
        if window is not None:
            distance = torch.arange(stop - height, stop, device=device)[:, None] - torch.arange(
                seen.start, stop, device=device
            )
            weights.masked_fill_(distance >= window, -math.inf)
        if bias is not None:
            weights.add_(bias.expand(n_heads, n_rows, -1)[heads, None, rows])
        peak = weights.amax(-1, keepdim=True)
        total = weights.sub_(peak).exp2_().sum(-1, keepdim=True)
        mixed = product(weights.flatten(1, 2), values[heads, seen].mT)
        torch.div(mixed.unflatten(1, (-1, height)), total, out=output[heads, :, rows])
        peaks[heads, :, rows], totals[heads, :, rows] = peak, total
        if visit is not None:
            peak = peak[..., 0] / LOG2_E
            visit(Tile(heads, rows, seen, weights, peak, peak + total[..., 0].log()))
    return Attended(output, (peaks / LOG2_E + totals.log())[..., 0])
