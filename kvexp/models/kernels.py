"""torch's private operators, each for want of a public one. `pyproject.toml` bounds the versions that have them."""

import torch
from torch import Tensor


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


def packed(weight: Tensor) -> Tensor:
    """In oneDNN's blocked layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 256)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Through oneDNN, in float32."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
