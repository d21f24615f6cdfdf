"""Rotary position embeddings, forwards and backwards."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvexp.errors import KvexpError


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # [rotary channels / 2]; later channels are not rotated
    gain: float  # YaRN and LongRoPE multiply cos and sin by this
    interleaved: bool = False  # neighbouring channels turn together, rather than those half the rotary size apart

    def apply(self, x: Tensor, positions: Tensor) -> Tensor:
        """`x` is `[..., token, channel]`; `positions` broadcasts against `[..., token]`. Returns float32."""
        return self._turn(x, positions, self.gain)

    def undo(self, x: Tensor, positions: Tensor) -> Tensor:
        return self._turn(x, -positions, 1 / self.gain)

    def shift(self, x: Tensor, steps: Tensor) -> Tensor:
        """Move vectors that are already rotated by a number of positions."""
        return self._turn(x, steps, 1.0)

    def mean_matrix(self, start: int, count: int, head_dim: int) -> Tensor:
        """`[channel, channel]`: the mean rotation over `count` positions from `start`, acting on column vectors."""
        device = self.frequencies.device
        angles = torch.arange(start, start + count, device=device)[:, None] * self.frequencies
        identity = torch.eye(head_dim, device=device)
        return self._mix(identity, angles.cos().mean(0) * self.gain, angles.sin().mean(0) * self.gain).T

    def _turn(self, x: Tensor, positions: Tensor, gain: float) -> Tensor:
        angles = positions[..., None] * self.frequencies.to(x.device)
        return self._mix(x.float(), angles.cos() * gain, angles.sin() * gain)

    def _mix(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        half = cos.shape[-1]
        turned, rest = x[..., : 2 * half], x[..., 2 * half :]
        first, second = (
            (turned[..., ::2], turned[..., 1::2]) if self.interleaved else (x[..., :half], turned[..., half:])
        )
        pair = [first * cos - second * sin, second * cos + first * sin]
        return torch.cat([torch.stack(pair, -1).flatten(-2), rest] if self.interleaved else [*pair, rest], -1)


class UnknownRope(Rope):
    """For a layer whose keys depend on their position in some other way. Most presses never ask."""

    def _mix(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        raise KvexpError("the press moves keys or queries between positions, and this model's are not placed by RoPE")
