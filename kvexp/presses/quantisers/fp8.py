"""8-bit floats, E4M3."""

import torch
from torch import Tensor

from kvexp.engine.rounding import Kind
from kvexp.presses.quantisers.base import Quantiser

LARGEST = torch.finfo(torch.float8_e4m3fn).max


class FP8(Quantiser):
    """As in transformers' `QuantizedCache(backend="fp8")`."""

    keeps_zero_channels = True
    calibrated: bool = True  # false: a scale of 1, as is vLLM's default

    def round(self, x: Tensor, kind: Kind) -> Tensor:
        return x.clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn).float()

    def nbytes(self, kind: Kind, head_dim: int) -> float:
        return head_dim

    def scale(self, x: Tensor, kind: Kind) -> Tensor | None:
        return (x.abs().amax() / LARGEST).clamp(min=torch.finfo(x.dtype).tiny) if self.calibrated else None
