"""A quantiser rounds pairs and reads them back. Nothing is packed: it states what the codes would take."""

import logging
import math
from functools import cache
from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor

from kvexp.engine.rounding import KINDS, Kind
from kvexp.errors import GuardError, KvexpError
from kvexp.models.architecture import Architecture
from kvexp.presses.component import Component
from kvexp.presses.scoring import blaming

log = logging.getLogger(__name__)

Bits = Annotated[int, Field(ge=1, le=8, strict=True)]
Length = Annotated[int, Field(ge=0, le=1024, strict=True)]


class Quantiser(Component):
    keeps_zero_channels: ClassVar[bool] = False  # a channel of the keys that a press has pruned need not be stored

    residual: Length = 0  # the latest pairs of a head that wait in full precision
    exact_layers: Length = 0  # at each end of the model

    def round(self, x: Tensor, kind: Kind) -> Tensor:
        """What is read back for `x[..., channel]`, in float32. Each token must be rounded on its own.

        With a `key_group`, keys are `[..., token of one group, channel]`, and each group is rounded on its own.
        """
        raise NotImplementedError

    def nbytes(self, kind: Kind, head_dim: int) -> float:
        """Of one token's key, or value, in one head: its codes, and its own scales and offsets."""
        raise NotImplementedError

    @property
    def key_group(self) -> int:
        """How many consecutive tokens' keys are rounded together, once `residual` of them have gathered."""
        return 1

    def group_bytes(self, head_dim: int) -> float:
        """Of what the keys of one group share."""
        return 0

    def scale(self, x: Tensor, kind: Kind) -> Tensor | None:
        """From one layer's context `x[head, token, channel]`: a fixed divisor, which `round` sees applied.

        It broadcasts against `[head, 1, channel]`, and its bytes are counted.
        """
        return None

    def rounded_layers(self, architecture: Architecture) -> list[int]:
        return [n for n in architecture.compressible if min(n, len(architecture.layers) - 1 - n) >= self.exact_layers]

    def bind(self, architecture: Architecture) -> Self:
        if self.key_group < 1 or (self.key_group > 1 and (not self.residual or self.residual % self.key_group)):
            raise KvexpError(
                f"quant.residual={self.residual} must be one or more whole groups of {self.key_group} keys"
            )
        if not self.rounded_layers(architecture):
            _note_idle(self.exact_layers, architecture.name)
        for kind in KINDS:
            self._try(kind, architecture.head_dim)
        return self

    def calibrate(self, x: Tensor, kind: Kind) -> Tensor | None:
        """`scale`, checked."""
        if type(self).scale is Quantiser.scale:
            return None
        with blaming(self.title):
            scale = self.scale(x.nan_to_num(0, 0, 0).float(), kind)  # an evicted pair need not be finite
            if scale is not None:
                scale.expand(len(x), 1, x.shape[2])
        return scale

    def read_back(self, x: Tensor, kind: Kind, scale: Tensor | None = None) -> Tensor:
        """`round`, for `x[..., token, channel]` of any type, in whole groups."""
        if not x.numel():
            return x
        given = x.to(torch.float32, copy=True) if scale is None else x.float() / scale
        if kind == "keys" and self.key_group > 1:
            given = given.unflatten(-2, (-1, self.key_group))
        with blaming(self.title):
            found = self.round(given, kind)
        if not isinstance(found, Tensor) or found.shape != given.shape:
            raise GuardError(f"{self.title} must return a tensor of the shape that it is given, {list(given.shape)}")
        found = found.reshape(x.shape)
        return (found if scale is None else found * scale).to(x.dtype)

    def _try(self, kind: Kind, head_dim: int) -> None:
        """A batch's pairs are rounded in one call, so one that looked at the others would mix up the rows."""
        with blaming(self.title):
            sizes = self.nbytes(kind, head_dim), self.group_bytes(head_dim)
        if not all(isinstance(size, int | float) and 0 <= size < math.inf for size in sizes):
            raise KvexpError(f"{self.title} must give its bytes as numbers from 0, not {sizes[0]} and {sizes[1]}")
        length = self.key_group if kind == "keys" else 1
        x = torch.randn(2, 2 * length, head_dim, generator=torch.Generator().manual_seed(0))
        x[0, :length] /= 8
        together, alone = self.read_back(x, kind)[:1, :length], self.read_back(x[:1, :length], kind)
        if not torch.allclose(together, alone, atol=1e-5, equal_nan=True):
            raise KvexpError(
                f"{self.title} rounds a token's {kind} differently beside other tokens, so an answer would depend on "
                "its batch. Take statistics over the last axis, or over the context in `scale`, and draw no noise"
            )


@cache  # once, for all the cells of a grid
def _note_idle(exact_layers: int, model: str) -> None:
    log.warning("quant.exact_layers=%d leaves no layer of %s to quantise.", exact_layers, model)
