"""A replay with a backward pass."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from kvexp.engine.attention import as_bias
from kvexp.engine.prefill import Context
from kvexp.models import seam
from kvexp.models.model import QKV


def replay_with_gradients(context: Context, tokens: Sequence[int]) -> dict[int, tuple[QKV, Tensor]]:
    """For each compressible layer, the replay's attention inputs, and `[token]`: how much its attention output matters.

    That is the norm of the gradient, at that output, of the squared norm of the last layer's.
    """
    model, n_fed = context.model, len(tokens)
    layers, numbers = model.architecture.layers, model.architecture.compressible
    qkvs: dict[int, QKV] = {}
    outputs: list[Tensor] = []  # of each of their attention blocks, and then of the last layer

    @cache
    def bias(n_keys: int, window: int | None, group: int, has_sink: bool, device: torch.device) -> Tensor:
        age = torch.arange(n_keys - n_fed, n_keys, device=device)[:, None] - torch.arange(n_keys, device=device)
        visible = ((age >= 0) & (age < (window or n_keys))).repeat(group, 1)
        return as_bias(pad(visible, (0, has_sink), value=True), model.dtype)

    def attention(qkv: QKV) -> Tensor:
        layer = layers[qkv.number]
        qkvs[qkv.number] = QKV._make(x.detach() if isinstance(x, Tensor) else x for x in qkv)
        past = context.cache.layers[qkv.number if layer.source is None else layer.source]
        keys, values = torch.cat([past.keys[None], qkv.keys], 2), torch.cat([past.values[None], qkv.values], 2)
        mask = bias(keys.shape[2], layer.window, layer.group, qkv.sinks is not None, keys.device)
        if qkv.sinks is not None:  # one more pair, of zeros, with the sink's logit as its bias
            keys, values, mask = pad(keys, (0, 0, 0, 1)), pad(values, (0, 0, 0, 1)), mask.repeat(layer.heads, 1, 1)
            mask[..., -1] = qkv.sinks.repeat_interleave(n_fed, 1)
        output = scaled_dot_product_attention(qkv.queries.flatten(2, 3), keys, values, mask, scale=layer.scale)
        return output.unflatten(2, (-1, n_fed))

    with torch.enable_grad(), ExitStack() as hooks:
        embeddings, norm = model.decoder.get_input_embeddings(), seam.final_norm(model.decoder)
        hooks.enter_context(embeddings.register_forward_hook(lambda _, __, out: out.requires_grad_().clone()))
        for module in map(model.attention_module, numbers):
            hooks.enter_context(module.register_forward_hook(lambda _, __, out: outputs.append(out[0])))
        hooks.enter_context(norm.register_forward_pre_hook(lambda _, given: outputs.append(given[0])))
        positions = torch.arange(context.n_tokens, context.n_tokens + n_fed, device=model.device)
        states = seam.States([context.cache.state], [n_fed])
        model.run(torch.tensor([tokens], device=model.device), positions[None], attention, states)
        gradients = torch.autograd.grad(outputs.pop().float().square().sum(), outputs)
    return {n: (qkvs[n], gradient[0].float().norm(dim=-1)) for n, gradient in zip(numbers, gradients, strict=True)}
