"""torch's private operators, each for want of a public one. `pyproject.toml` bounds the versions that have them."""

from functools import cache

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention


def attention(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Fused attention with its log-sum-exp, which no public operator returns beside a bias on both devices.

    Queries are `[batch, head, row, channel]`, keys and values `[batch, key, channel]`. `causal` needs a square.
    """
    keys, values = keys[:, None], values[:, None]
    if not queries.is_cuda:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            queries, keys, values, 0.0, causal, attn_mask=bias, scale=scale
        )
    keys, values = (x.expand(-1, queries.shape[1], -1, -1) for x in (keys, values))
    bias = None if bias is None else bias.expand(*queries.shape[:3], -1)
    output, lse, _, _ = torch.ops.aten._scaled_dot_product_efficient_attention(
        queries, keys, values, bias, True, 0.0, causal, scale=scale
    )
    return output, lse[..., : queries.shape[2]]  # the kernel pads it


def has_flash(queries: Tensor) -> bool:
    return queries.is_cuda and _has_flash(queries.device, queries.dtype, queries.shape[-1])


@cache
def _has_flash(device: torch.device, dtype: torch.dtype, n_channels: int) -> bool:
    x = torch.empty(1, 1, 1, n_channels, dtype=dtype, device=device)
    is_fit = n_channels % 8 == 0 and torch.version.hip is None  # the public operator pads, and ROCm's lacks windows
    return is_fit and can_use_flash_attention(SDPAParams(x, x, x, None, 0.0, False, False))


def flash_attention(
    queries: Tensor, keys: Tensor, values: Tensor, causal: bool, window: int | None, scale: float
) -> tuple[Tensor, Tensor]:
    """As `attention` without a bias, and faster. With `causal`, the last row is the last key.

    The public operator has neither windows nor a log-sum-exp, and on Hopper it prefers cuDNN, which builds a plan for
    every new length.
    """
    given = [x.transpose(0, 1)[None] for x in (queries.flatten(0, 1), keys, values)]  # [1, token, head, channel]
    reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    output, lse, *_ = torch.ops.aten._flash_attention_forward(
        *given, None, None, queries.shape[2], keys.shape[1], 0.0, causal, False, scale=scale, **reach
    )
    return output[0].transpose(0, 1).unflatten(0, queries.shape[:2]), lse[0].unflatten(0, queries.shape[:2])


def packed(weight: Tensor) -> Tensor:
    """In oneDNN's blocked layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 256)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Through oneDNN, in float32."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
