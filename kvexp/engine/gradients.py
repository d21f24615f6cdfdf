"""A replay with a backward pass."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvexp.engine.attention import as_bias
from kvexp.engine.prefill import Context
from kvexp.models.model import QKV


def replay_with_gradients(context: Context, tokens: Sequence[int]) -> list[tuple[QKV, Tensor]]:
    """For every layer, the replay's attention inputs, and `[token]`: how much its attention output matters.

    That is the norm of the gradient, at that output, of the squared norm of the last layer's.
    """
    model, n_fed = context.model, len(tokens)
    architecture = model.architecture
    qkvs: list[QKV] = []
    outputs: list[Tensor] = []  # of each attention block, and then of the last layer

    @cache
    def bias(n_keys: int, window: int | None, device: torch.device) -> Tensor:
        age = torch.arange(n_keys - n_fed, n_keys, device=device)[:, None] - torch.arange(n_keys, device=device)
        return as_bias(((age >= 0) & (age < (window or n_keys))).repeat(architecture.group, 1), model.dtype)

    def attention(qkv: QKV) -> Tensor:
        qkvs.append(qkv._replace(**{name: x.detach() for name, x in qkv._asdict().items() if isinstance(x, Tensor)}))
        past = context.cache.layers[qkv.number]
        keys, values = torch.cat([past.keys[None], qkv.keys], 2), torch.cat([past.values[None], qkv.values], 2)
        mask = bias(keys.shape[2], architecture.windows[qkv.number], keys.device)
        output = scaled_dot_product_attention(qkv.queries.flatten(2, 3), keys, values, mask, scale=architecture.scale)
        return output.unflatten(2, (-1, n_fed))

    with torch.enable_grad(), ExitStack() as hooks:
        for layer in model.decoder.layers:
            hooks.enter_context(layer.self_attn.register_forward_hook(lambda _, __, out: outputs.append(out[0])))
        hooks.enter_context(model.decoder.norm.register_forward_pre_hook(lambda _, given: outputs.append(given[0])))
        inputs = model.decoder.embed_tokens(torch.tensor([tokens], device=model.device)).requires_grad_()
        positions = torch.arange(context.n_tokens, context.n_tokens + n_fed, device=model.device)
        model.run(inputs, positions[None], attention, long=context.cache.long)
        gradients = torch.autograd.grad(outputs.pop().float().square().sum(), outputs)
    return [(qkv, gradient[0].float().norm(dim=-1)) for qkv, gradient in zip(qkvs, gradients, strict=True)]
