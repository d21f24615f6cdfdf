"""A press is a scorer and an allocator, and may have adjusters, transforms, a decoding rule and a quantiser."""

from kvexp.engine.layer import Layer
from kvexp.presses.adjusters.base import Adjuster
from kvexp.presses.allocators.base import Allocation, Allocator
from kvexp.presses.budget import Budget
from kvexp.presses.quantisers.base import Quantiser
from kvexp.presses.scorers.base import ContextScorer, Protected, Scorer
from kvexp.presses.scores import Scores
from kvexp.presses.transforms.base import Transform

__all__ = [
    "Adjuster",
    "Allocation",
    "Allocator",
    "Budget",
    "ContextScorer",
    "Layer",
    "Protected",
    "Quantiser",
    "Scorer",
    "Scores",
    "Transform",
]
