"""One sequence's pass over some tokens, after a cache or from the start. Prefills and replays are made of it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvexp.engine.attention import Attended, attend, attend_causally, merge
from kvexp.engine.cache import Cache, Pairs
from kvexp.engine.pages import bias_of
from kvexp.models.architecture import LayerSpec
from kvexp.models.model import QKV, Model
from kvexp.models.seam import States

# Sees a compressible layer's inputs and its new pairs. Returns the attention output, or None for the usual one.
Reader = Callable[[QKV, Pairs], Tensor | None]


def feed(model: Model, cache: Cache | None, inputs: Sequence[int] | Tensor, read: Reader | None = None) -> Cache:
    """What token ids, or embeddings `[token, width]`, add to `cache`. That stays as it is: see `Cache.followed_by`."""
    layers, start = model.architecture.layers, 0 if cache is None else cache.position
    last = max(number for number, layer in enumerate(layers) if layer.kind != "shared")
    nothing = torch.empty(1, 0, 1, dtype=model.dtype, device=model.device)
    added = [Pairs.whole(nothing, nothing)] * len(layers)

    def attention(qkv: QKV) -> Tensor | None:
        layer, output = layers[qkv.number], None
        own = Pairs.whole(qkv.keys[0].contiguous(), qkv.values[0].contiguous(), start)
        if layer.kind != "shared":
            added[qkv.number] = own if layer.window is None else own.last(layer.window - 1)
        if read is not None and layer.kind == "full":
            output = read(qkv, own)
        if qkv.number == last:
            return None  # nothing reads this pass's output: a question follows
        if output is None:
            past = None if cache is None else cache.layers[qkv.number if layer.source is None else layer.source]
            output = _attend(layer, qkv, own, past)
        return output[None]

    states = States([{} if cache is None else cache.state], [len(inputs)])
    positions = torch.arange(start, start + len(inputs), device=model.device)
    model.run(torch.as_tensor(inputs, device=model.device)[None], positions[None], attention, states)
    return Cache(tuple(added), start + len(inputs), states.rows[0])


def with_sinks(attended: Attended, sinks: Tensor | None) -> Attended:
    """A learned sink is a key with a fixed logit and no value."""
    if sinks is None:
        return attended
    return merge(attended, Attended(attended.output.new_zeros(1), sinks[..., None]))


def _attend(layer: LayerSpec, qkv: QKV, own: Pairs, past: Pairs | None) -> Tensor:
    queries = qkv.queries[0]
    if past is None and qkv.sinks is None:
        return attend_causally(layer, queries, own.keys, own.values, layer.window)
    if past is not None and layer.window is not None:
        own, past = past.followed_by(own), None
    bias = None if own.bias is None else bias_of(own, own.keep)[:, None]
    attended = attend(layer, queries, own.keys, own.values, causal=True, window=layer.window, bias=bias)
    if past is not None:
        is_whole = past.bias is None and not any(past.keep.stride())  # as `Pairs.whole` makes it
        bias = None if is_whole else bias_of(past, past.keep)[:, None]
        attended = merge(attended, attend(layer, queries, past.keys, past.values, bias=bias))
    return with_sinks(attended, qkv.sinks).output
