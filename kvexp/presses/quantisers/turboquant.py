"""TurboQuant as vLLM ships it: keys are a norm and a rotated direction, and values are integers."""

import math
from functools import cache
from itertools import pairwise
from statistics import NormalDist

import torch
from torch import Tensor

from kvexp.engine.rounding import Kind
from kvexp.models.architecture import Architecture
from kvexp.presses.quantisers.base import Bits, Length, Quantiser
from kvexp.presses.quantisers.integers import GROUP_BYTES, LARGEST, packed_bytes, round_groups

NORM_BYTES = 2


class TurboQuant(Quantiser):
    """https://arxiv.org/abs/2504.19874"""

    key_bits: Bits = 4
    value_bits: Bits = 4
    exact_layers: Length = 2

    def round(self, x: Tensor, kind: Kind) -> Tensor:
        if kind == "values":
            return round_groups(x, self.value_bits)
        rotation, bounds, levels = _codebook(x.shape[-1], self.key_bits, x.device)
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        direction = levels.take(torch.bucketize((x @ rotation).div_(norm.clamp(min=1e-20)), bounds))
        length = norm.clamp_(max=LARGEST).half() / torch.linalg.vector_norm(direction, dim=-1, keepdim=True)
        return (direction @ rotation).mul_(length)

    def nbytes(self, kind: Kind, head_dim: int) -> float:
        if kind == "values":
            return packed_bytes(head_dim, self.value_bits) + GROUP_BYTES
        return packed_bytes(head_dim, self.key_bits) + NORM_BYTES

    def rounded_layers(self, architecture: Architecture) -> list[int]:
        """vLLM spares no layer of a hybrid, which has few with attention."""
        return list(architecture.compressible) if architecture.recurrent else super().rounded_layers(architecture)


@cache
def centroids(bits: int) -> list[float]:
    """Lloyd and Max's, for a standard normal."""
    normal, count = NormalDist(), 2**bits
    # High-resolution theory's points, from which few iterations are needed.
    points = [math.sqrt(3) * normal.inv_cdf((index + 0.5) / count) for index in range(count)]
    for _ in range(300):
        bounds = [-math.inf, *((a + b) / 2 for a, b in pairwise(points)), math.inf]
        points = [(normal.pdf(a) - normal.pdf(b)) / (normal.cdf(b) - normal.cdf(a)) for a, b in pairwise(bounds)]
    return points


def hadamard(size: int) -> Tensor:
    """Orthogonal and symmetric. The odd factor of a size such as 96 gets a Hartley matrix."""
    if size % 2 == 0:
        return torch.kron(torch.tensor([[1, 1], [1, -1]], dtype=torch.float64), hadamard(size // 2)) / math.sqrt(2)
    steps = torch.arange(size, dtype=torch.float64)
    angles = 2 * math.pi * steps.outer(steps) / size
    return (angles.cos() + angles.sin()) / math.sqrt(size)


@cache
def _codebook(head_dim: int, bits: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    levels = torch.tensor(centroids(bits)) / math.sqrt(head_dim)
    return hadamard(head_dim).float().to(device), ((levels[1:] + levels[:-1]) / 2).to(device), levels.to(device)
