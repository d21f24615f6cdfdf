"""A press is a scorer, an allocator and, for a few, a transform or a rule for evicting while decoding."""

from kvexp.engine.layer import Layer
from kvexp.presses.allocators.base import Allocation, Allocator
from kvexp.presses.budget import Budget
from kvexp.presses.scorers.base import ContextScorer, Protected, Scorer
from kvexp.presses.scores import Scores
from kvexp.presses.transforms.base import Transform

__all__ = ["Allocation", "Allocator", "Budget", "ContextScorer", "Layer", "Protected", "Scorer", "Scores", "Transform"]
