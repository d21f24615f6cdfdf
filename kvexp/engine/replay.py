"""Further passes over an uncompressed context, which leave its cache as it was."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvexp.engine.attention import Attended, Tile, attend, merge
from kvexp.engine.feed import feed, with_sinks
from kvexp.engine.layer import Layer
from kvexp.engine.prefill import Context
from kvexp.models.model import QKV

# Given a compressible layer and the replay's own attention inputs, returns the attention output.
Reader = Callable[[Layer, QKV], Tensor]


def replay(context: Context, tokens: Sequence[int], read: Reader) -> None:
    layers = {layer.number: layer for layer in context.layers}
    feed(context.model, context.cache, tokens, lambda qkv, _: read(layers[qkv.number], qkv))


def attend_near(layer: Layer, qkv: QKV, focus: range, n_sink: int, visit: Callable[[Tile, Tensor], None]) -> Attended:
    """A replay's attention over the sinks, the tokens in `focus` and the replay itself.

    `visit(tile, factor)` gets the weights on the focus as `tile.weights * factor[..., None]`. The attention matrix
    is never whole.
    """
    architecture, queries = layer.model.architecture, qkv.queries[0]
    # The sinks go in front of the replay's own keys, where every query sees them.
    keys, values = (
        torch.cat([old[:, : min(n_sink, focus.start)], new[0]], 1)
        for old, new in ((layer.keys, qkv.keys), (layer.values, qkv.values))
    )
    own = with_sinks(attend(architecture, queries, keys, values, causal=True), qkv.sinks)

    def normalise(tile: Tile) -> None:
        visit(tile, (tile.peak - torch.logaddexp(tile.lse, own.lse[tile.heads, :, tile.rows])).exp())

    span = slice(focus.start, focus.stop)
    return merge(own, attend(architecture, queries, layer.keys[:, span], layer.values[:, span], visit=normalise))


def attend_with_focus(
    layer: Layer, qkv: QKV, focus: range, n_sink: int, visit: Callable[[Tile, Tensor], None]
) -> Tensor:
    """The output of attention over the whole context, while `visit` sees what `attend_near` shows it."""
    near = attend_near(layer, qkv, focus, n_sink, visit)
    keys, values = (torch.cat([x[:, n_sink : focus.start], x[:, focus.stop :]], 1) for x in (layer.keys, layer.values))
    if not keys.shape[1]:
        return near.output
    return merge(near, attend(layer.model.architecture, qkv.queries[0], keys, values)).output
