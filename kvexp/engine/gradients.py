"""Passes that have a backward pass: KVgrad's replay, and those that fit RestoreKV."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from kvexp.engine.attention import as_bias
from kvexp.engine.cache import Cache, Pairs
from kvexp.engine.prefill import Context
from kvexp.models import seam
from kvexp.models.model import QKV, Model

# Not cuDNN, which builds a plan for each new length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def feed_with_gradients(
    model: Model, past: Cache, inputs: Sequence[int] | Tensor, visit: Callable[[QKV], None] | None = None
) -> tuple[Cache, Tensor]:
    """What `feed` adds to a cache, and the final hidden states `[token, width]`."""
    layers, n_fed = model.architecture.layers, len(inputs)
    nothing = torch.empty(1, 0, 1, dtype=model.dtype, device=model.device)
    added = [Pairs.whole(nothing, nothing)] * len(layers)

    @cache  # the backward pass holds on to each layer's
    def causal(n_keys: int, window: int | None, group: int, has_sink: bool, device: torch.device) -> Tensor:
        age = torch.arange(n_keys - n_fed, n_keys, device=device)[:, None] - torch.arange(n_keys, device=device)
        visible = ((age >= 0) & (age < (window or n_keys))).repeat(group, 1)
        return as_bias(pad(visible, (0, has_sink), value=True), model.dtype)

    def attention(qkv: QKV) -> Tensor:
        layer, has_sink = layers[qkv.number], qkv.sinks is not None
        if visit is not None:
            visit(qkv)
        if layer.kind != "shared":
            added[qkv.number] = Pairs.whole(qkv.keys[0], qkv.values[0], past.position)
        held = past.layers[qkv.number if layer.source is None else layer.source]
        keys, values = torch.cat([held.keys[None], qkv.keys], 2), torch.cat([held.values[None], qkv.values], 2)
        mask = causal(keys.shape[2], layer.window, layer.group, has_sink, keys.device)
        if any(held.keep.stride()):  # not as `Pairs.whole` makes it
            mask = mask.minimum(as_bias(pad(held.keep, (0, n_fed + has_sink), value=True), model.dtype)[:, None])
        if qkv.sinks is not None:  # one more pair, of zeros, with the sink's logit as its bias
            keys, values = pad(keys, (0, 0, 0, 1)), pad(values, (0, 0, 0, 1))
            mask = mask.expand(layer.heads, -1, -1).clone()
            mask[..., -1] = qkv.sinks.repeat_interleave(n_fed, 1)
        queries = qkv.queries.flatten(2, 3)
        if layer.softcap is None:
            with sdpa_kernel(_KERNELS):
                output = scaled_dot_product_attention(queries, keys, values, mask, scale=layer.scale)
        else:
            logits = (queries.float() @ keys.float().mT * (layer.scale / layer.softcap)).tanh() * layer.softcap
            output = (logits + mask).softmax(-1).to(values.dtype) @ values
        return output.unflatten(2, (-1, n_fed))

    states = seam.States([past.state], [n_fed])
    positions = torch.arange(past.position, past.position + n_fed, device=model.device)
    hidden = model.run(torch.as_tensor(inputs, device=model.device)[None], positions[None], attention, states)
    assert hidden is not None
    return Cache(tuple(added), past.position + n_fed, states.rows[0]), hidden[0]


def replay_with_gradients(context: Context, tokens: Sequence[int]) -> dict[int, tuple[QKV, Tensor]]:
    """For each compressible layer, the replay's attention inputs, and `[token]`: how much its attention output matters.

    That is the norm of the gradient, at that output, of the squared norm of the last layer's.
    """
    model, numbers = context.model, context.model.architecture.compressible
    qkvs: dict[int, QKV] = {}
    outputs: list[Tensor] = []  # of each of their attention blocks, and then of the last layer

    def note(qkv: QKV) -> None:
        qkvs[qkv.number] = QKV._make(x.detach() if isinstance(x, Tensor) else x for x in qkv)

    with torch.enable_grad(), ExitStack() as hooks:
        embeddings, norm = model.decoder.get_input_embeddings(), seam.final_norm(model.decoder)
        hooks.enter_context(embeddings.register_forward_hook(lambda _, __, out: out.requires_grad_().clone()))
        for module in map(model.attention_module, numbers):
            hooks.enter_context(module.register_forward_hook(lambda _, __, out: outputs.append(out[0])))
        hooks.enter_context(norm.register_forward_pre_hook(lambda _, given: outputs.append(given[0])))
        feed_with_gradients(model, context.cache, tokens, note)
        gradients = torch.autograd.grad(outputs.pop().float().square().sum(), outputs)
    return {n: (qkvs[n], gradient[0].float().norm(dim=-1)) for n, gradient in zip(numbers, gradients, strict=True)}
