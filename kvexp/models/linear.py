"""Float32 matrix products on a CPU, through oneDNN where that is faster.

torch's default goes to MKL, which repacks the weights on every call and leaves AVX-512 unused on AMD processors.
With AVX2 alone and many rows, MKL is the faster.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from kvexp.models import kernels

MANY_ROWS = 1024  # enough to repay unpacking a weight


def has_onednn(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def onednn_is_wider(x: Tensor) -> bool:
    return has_onednn(x) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.mT` for `[batch, rows, k]` and `[batch, columns, k]`."""
    if len(b) == 1 and onednn_is_wider(b) and not (a.requires_grad or b.requires_grad):
        # With gaps between its rows or columns, oneDNN takes a reference kernel that is 1000 times slower.
        matrix = b[0] if b[0].T.is_contiguous() else b[0].contiguous()
        return kernels.linear(a, matrix)
    if len(a) == len(b) == 1 and b.is_cpu:  # a slab for each thread: MKL shares out a thin product badly
        n_slabs = math.gcd(a.shape[1], torch.get_num_threads())
        return (a[0].unflatten(0, (n_slabs, -1)) @ b.mT.expand(n_slabs, -1, -1)).flatten(0, 1)[None]
    return a @ b.mT


class PackedLinear(nn.Linear):
    """A linear layer that holds its weight only in oneDNN's blocked layout."""

    def __init__(self, layer: nn.Linear) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.bias = layer.in_features, layer.out_features, layer.bias
        self.packed = kernels.packed(layer.weight.detach())
        self.transposed: Tensor | None = None

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.packed.to_dense()

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return _WithGradient.apply(x, self)
        if x.numel() >= MANY_ROWS * self.in_features and not onednn_is_wider(x):
            return nn.functional.linear(x, self.weight, self.bias)
        return kernels.linear(x, self.packed, self.bias)


class _WithGradient(torch.autograd.Function):
    """Unpacks the weight only when the backward pass gets there."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: PackedLinear) -> Tensor:
        ctx.layer = layer
        return layer.forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if ctx.layer.transposed is not None:
            return kernels.linear(gradient.contiguous(), ctx.layer.transposed), None
        return product(gradient, ctx.layer.weight.T[None]), None


def pack_linears(module: nn.Module) -> None:
    for name, child in module.named_children():
        if type(child) is nn.Linear and has_onednn(child.weight):
            setattr(module, name, PackedLinear(child))
        else:
            pack_linears(child)


def pack_transposes(module: nn.Module, room: int) -> None:
    """For many backward passes of few rows, which would mostly unpack weights. Takes at most `room` bytes."""
    for layer in module.modules():
        if isinstance(layer, PackedLinear) and (room := room - 4 * layer.packed.numel()) >= 0:
            layer.transposed = kernels.packed(layer.weight.T.contiguous())
