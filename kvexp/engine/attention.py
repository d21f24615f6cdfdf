"""Attention that also returns its log-sum-exp, so that parts computed separately can be merged exactly.

Queries are `[head, group, row, channel]`. Everything along `group` shares one mask; `row` is the axis along which
masks differ (positions in a prefill, sequences in a batch). Keys and values are `[head, key, channel]`.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvexp.models import kernels
from kvexp.models.linear import has_onednn, onednn_is_wider, product

ALIGNMENT = 16  # CUDA's fused kernel wants a bias whose rows start at multiples of this
LOG2_E = math.log2(math.e)
CPU_TILE = 3 * 2**19  # logits; about what the cores' caches hold
GPU_TILE = 2**27
CAUSAL_ROWS = 192  # taller tiles waste work above the diagonal
WINDOW_ROWS = 512
FEW_ROWS = 16
# Not cuDNN's, which builds a plan for every new length, and that takes longer than the prefill.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class Logits(Protocol):
    """How a layer makes logits of its products."""

    @property
    def scale(self) -> float: ...
    @property
    def softcap(self) -> float | None: ...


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
    n_keys = visible.shape[-1]
    bias = torch.zeros(*visible.shape[:-1], n_keys + -n_keys % ALIGNMENT, dtype=dtype, device=visible.device)
    return bias[..., :n_keys].masked_fill_(~visible, hidden_logit(dtype))


def attend(
    layer: Logits,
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
    n_rows, n_keys = queries.shape[2], keys.shape[1]
    if n_keys == 0:
        return Attended(torch.zeros_like(queries), torch.full(queries.shape[:-1], -1e30, device=queries.device))
    window, mask = window if window and window < n_keys else None, None if bias is None else bias[:, None]
    # On a CPU, one walk over the tiles gives both weights and output, and the fused kernel multiplies through MKL.
    tiles_win = visit is not None or (onednn_is_wider(queries) and _fills_tiles(queries, n_keys))
    if not _is_fused(layer, queries) or (tiles_win and queries.is_cpu):
        return _tiled(layer, queries, keys, values, causal, window, mask, visit)
    if not causal:
        attended = attend_fused(layer, queries, keys, values, mask)
    elif window is not None:
        attended = _banded(layer, queries, keys, values, window, mask)
    else:
        earlier, own = slice(0, n_keys - n_rows), slice(n_keys - n_rows, None)
        own_mask = None if mask is None else _aligned(mask[..., own])
        attended = Attended(*kernels.attention(queries, keys[:, own], values[:, own], own_mask, True, layer.scale))
        if earlier.stop:
            rest = None if mask is None else mask[..., earlier]
            attended = merge(attended, attend_fused(layer, queries, keys[:, earlier], values[:, earlier], rest))
    if visit is not None:
        for heads, rows, seen, weights in _logit_tiles(layer, queries, keys, causal, window, mask):
            lse = attended.lse[heads, :, rows]
            visit(Tile(heads, rows, seen, weights.sub_(lse[..., None], alpha=LOG2_E).exp2_(), lse, lse))
    return attended


def attend_fused(layer: Logits, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Attended:
    """All heads at once. `bias` broadcasts against `[head, group, row, key]`."""
    # The CPU's kernel takes the rows of one mask at a time. Where those are few, whole products are faster.
    is_thin = bias is not None and bias.shape[1] > 1 and queries.shape[2] < FEW_ROWS and has_onednn(queries)
    if not _is_fused(layer, queries) or (is_thin and queries[..., 0].numel() * keys.shape[1] <= 4 * CPU_TILE):
        return _tiled(layer, queries, keys, values, False, None, bias, None)
    # The kernels read the keys once for each group, and are at their best with many rows.
    shape = queries.shape[1:3]
    if bias is None or bias.shape[1:3] == (1, 1):
        output, lse = kernels.attention(queries.flatten(1, 2)[:, None], keys, values, bias, False, layer.scale)
        return Attended(output[:, 0].unflatten(1, shape), lse[:, 0].unflatten(1, shape))
    if shape[0] > shape[1]:
        output, lse = kernels.attention(queries.transpose(1, 2), keys, values, bias.transpose(1, 2), False, layer.scale)
        return Attended(output.transpose(1, 2), lse.transpose(1, 2))
    return Attended(*kernels.attention(queries, keys, values, bias, False, layer.scale))


def attend_causally(layer: Logits, queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
    """A prefill's attention. It needs no log-sum-exp, which frees CUDA to use its fastest kernel."""
    is_square = queries.shape[2] == keys.shape[1] and (window is None or window >= keys.shape[1])
    if queries.is_cuda and layer.softcap is None and is_square:
        keys, values = (x[:, None].expand_as(queries) for x in (keys, values))
        with sdpa_kernel(BACKENDS):
            return torch.nn.functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=layer.scale
            )
    return attend(layer, queries, keys, values, causal=True, window=window).output


def merge(first: Attended, second: Attended) -> Attended:
    """Attention over the union of two sets of keys."""
    share = torch.sigmoid(second.lse - first.lse)[..., None]
    output = torch.lerp(first.output.float(), second.output.float(), share)
    return Attended(output.to(first.output.dtype), torch.logaddexp(first.lse, second.lse))


def logits(layer: Logits, queries: Tensor, keys: Tensor, factor: float = 1.0) -> Tensor:
    """`[head, group, row, key]` in float32, times `factor`."""
    cap, rows = layer.softcap, queries.flatten(1, 2)
    scale = layer.scale * (factor if cap is None else 1 / cap)
    if queries.is_cuda and queries.dtype == keys.dtype != torch.float32:  # as exact, and on the tensor cores
        result = torch.bmm(rows, keys.mT, out_dtype=torch.float32).mul_(scale)
    else:
        result = product(rows.float() * scale, keys.float())
    result = result.unflatten(1, queries.shape[1:3])
    return result if cap is None else result.tanh() * (cap * factor)


def _is_fused(layer: Logits, queries: Tensor) -> bool:
    is_aligned = queries.shape[-1] * queries.itemsize % 16 == 0  # CUDA's kernels load 16 bytes at a time
    return layer.softcap is None and (queries.is_cpu or (queries.is_cuda and is_aligned))


def _fills_tiles(queries: Tensor, n_keys: int) -> bool:
    """Whether one head has enough work to repay a Python call of its own."""
    _, group, n_rows, _ = queries.shape
    return n_rows >= FEW_ROWS and n_keys >= 192 and group * n_rows * n_keys >= 2**15


def _aligned(bias: Tensor) -> Tensor:
    return torch.nn.functional.pad(bias, (0, -bias.shape[-1] % ALIGNMENT))[..., : bias.shape[-1]]


def _banded(layer: Logits, queries: Tensor, keys: Tensor, values: Tensor, window: int, bias: Tensor | None) -> Attended:
    """Causal attention within a window. Each call sees only the keys that its rows can reach."""
    n_rows, n_keys, device, parts = queries.shape[2], keys.shape[1], queries.device, []
    for start in range(0, n_rows, WINDOW_ROWS):
        rows = slice(start, min(start + WINDOW_ROWS, n_rows))
        first, stop = n_keys - n_rows + rows.start, n_keys - n_rows + rows.stop
        seen = slice(max(0, first - window + 1), stop)
        age = torch.arange(first, stop, device=device)[:, None] - torch.arange(seen.start, stop, device=device)
        mask = as_bias((age >= 0) & (age < window), queries.dtype)[None, None]
        if bias is not None:
            mask = _aligned(mask + bias.expand(-1, -1, n_rows, -1)[:, :, rows, seen])
        parts.append(attend_fused(layer, queries[:, :, rows], keys[:, seen], values[:, seen], mask))
    return Attended(*(torch.cat(pieces, 2) for pieces in zip(*parts, strict=True)))


def _logit_tiles(
    layer: Logits, queries: Tensor, keys: Tensor, causal: bool, window: int | None, bias: Tensor | None
) -> Iterator[tuple[slice, slice, slice, Tensor]]:
    """Heads, rows, keys and their logits in base 2, because torch's exp2 is twice as fast as its exp."""
    (n_heads, group, n_rows, _), n_keys, device = queries.shape, keys.shape[1], queries.device
    reach = n_keys if window is None else min(n_keys, 2 * window)
    n_at_once = 1 if queries.is_cpu and _fills_tiles(queries, reach) else n_heads
    tallest = max(1, (CPU_TILE if queries.is_cpu else GPU_TILE) // (n_at_once * group * reach), 192 // group)
    tallest -= tallest % 32 if tallest > 32 else 0  # so that threads get equal slabs
    if causal:
        tallest = min(tallest, CAUSAL_ROWS if queries.is_cpu else tallest, max(window or tallest, CAUSAL_ROWS))
        future = torch.full([min(tallest, n_rows)] * 2, -math.inf, device=device).triu_(1)
    keys = keys if queries.is_cuda else keys.float().contiguous()
    # Widest first: if each causal tile outgrew the last, malloc could reuse none, and would hold the whole matrix.
    for head, row in itertools.product(range(0, n_heads, n_at_once), reversed(range(0, n_rows, tallest))):
        heads, rows = slice(head, head + n_at_once), slice(row, min(row + tallest, n_rows))
        height = rows.stop - rows.start
        stop = n_keys - n_rows + rows.stop if causal else n_keys
        seen = slice(0 if window is None else max(0, stop - height - window + 1), stop)
        weights = logits(layer, queries[heads, :, rows], keys[heads, seen], LOG2_E)
        if causal:
            weights[..., -height:].add_(future[:height, :height])
        if window is not None:
            ends = torch.arange(stop - height, stop, device=device)[:, None]
            weights.masked_fill_(ends - torch.arange(seen.start, stop, device=device) >= window, -math.inf)
        if bias is not None:
            weights.add_(bias.expand(n_heads, -1, n_rows, -1)[heads, :, rows, seen], alpha=LOG2_E)
        yield heads, rows, seen, weights


def _tiled(
    layer: Logits,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    causal: bool,
    window: int | None,
    bias: Tensor | None,
    visit: Callable[[Tile], None] | None,
) -> Attended:
    output, values = torch.empty_like(queries), values.float().contiguous()
    peaks, totals = torch.empty(2, *queries.shape[:-1], 1, device=queries.device)
    for heads, rows, seen, weights in _logit_tiles(layer, queries, keys, causal, window, bias):
        peak = weights.amax(-1, keepdim=True)
        total = weights.sub_(peak).exp2_().sum(-1, keepdim=True)
        mixed = product(weights.flatten(1, 2), values[heads, seen].mT)
        torch.div(mixed.unflatten(1, weights.shape[1:3]), total, out=output[heads, :, rows])
        peaks[heads, :, rows], totals[heads, :, rows] = peak, total
        if visit is not None:
            peak = peak[..., 0] / LOG2_E
            visit(Tile(heads, rows, seen, weights, peak, peak + total[..., 0].log()))
    return Attended(output, (peaks / LOG2_E + totals.log())[..., 0])
