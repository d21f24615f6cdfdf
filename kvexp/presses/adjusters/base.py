"""An adjuster scales the scores of some tokens, in every layer and head, between the scorer and the allocator."""

import torch
from torch import Tensor

from kvexp.engine.prefill import ContextTokens
from kvexp.presses.component import Component


class Adjuster(Component):
    def factors(self, prompt: ContextTokens, n_sinks: int) -> Tensor:
        """`[token]`, above 0: 1 leaves a token alone, and less demotes it. Protected tokens are never adjusted."""
        raise NotImplementedError


def scaled(values: Tensor, factor: Tensor | float) -> Tensor:
    """A negative score is divided, so that a smaller factor never ranks a token higher."""
    return torch.where(values < 0, values / factor, values * factor)
