"""Integers between the least and the greatest element of a group, which keeps a 16-bit step and offset."""

import math

import torch
from pydantic import Field
from torch import Tensor

from kvexp.engine.rounding import Kind
from kvexp.presses.quantisers.base import Bits, Length, Quantiser

GROUP_BYTES = 4
LARGEST = torch.finfo(torch.float16).max


def encode(x: Tensor, bits: int, axis: int = -1) -> tuple[Tensor, Tensor, Tensor]:
    """The codes of groups along `axis`, their steps and their offsets."""
    levels, low = 2**bits - 1, x.amin(axis, keepdim=True)
    span = x.amax(axis, keepdim=True) - low
    inverse = levels / span.clamp(min=1e-20)
    codes = (x * inverse).sub_(low * inverse).round_().clamp_(0, levels)  # in hqq's order, so that ties fall alike
    step, low = torch.stack([span / levels, low]).clamp_(-LARGEST, LARGEST).half().float()
    return codes, step, low


def round_groups(x: Tensor, bits: int, axis: int = -1) -> Tensor:
    codes, step, low = encode(x, bits, axis)
    return codes.mul_(step).add_(low)


def packed_bytes(count: int, bits: int) -> int:
    return math.ceil(count * bits / 8)


class Integers(Quantiser):
    """A group is some channels of one token. The last group of a head may be shorter."""

    key_bits: Bits = 8
    value_bits: Bits = 8
    group_size: int = Field(32, ge=2, strict=True)

    def round(self, x: Tensor, kind: Kind) -> Tensor:
        size, bits = min(self.group_size, x.shape[-1]), self._bits(kind)
        whole = x.shape[-1] // size * size
        found = round_groups(x[..., :whole].unflatten(-1, (-1, size)), bits).flatten(-2)
        return found if whole == x.shape[-1] else torch.cat([found, round_groups(x[..., whole:], bits)], -1)

    def nbytes(self, kind: Kind, head_dim: int) -> float:
        return packed_bytes(head_dim, self._bits(kind)) + GROUP_BYTES * math.ceil(head_dim / self.group_size)

    def _bits(self, kind: Kind) -> int:
        return self.key_bits if kind == "keys" else self.value_bits


class KIVI(Integers):
    """https://arxiv.org/abs/2402.02750. A group of the keys is one channel of consecutive tokens."""

    keeps_zero_channels = True
    key_bits: Bits = 2
    value_bits: Bits = 2
    residual: Length = 32

    @property
    def key_group(self) -> int:
        return self.group_size

    def round(self, x: Tensor, kind: Kind) -> Tensor:
        return round_groups(x, self.key_bits, -2) if kind == "keys" else super().round(x, kind)

    def nbytes(self, kind: Kind, head_dim: int) -> float:
        return packed_bytes(head_dim, self.key_bits) if kind == "keys" else super().nbytes(kind, head_dim)

    def group_bytes(self, head_dim: int) -> float:
        return GROUP_BYTES * head_dim
