"""Structure demotion: punctuation and whitespace that repeat give way to content."""

from collections import Counter

import torch
from pydantic import Field
from torch import Tensor

from kvexp.engine.prefill import ContextTokens
from kvexp.presses.adjusters.base import Adjuster
from kvexp.presses.component import Positive
from kvexp.presses.token_kinds import token_kinds


class StructureDemotion(Adjuster):
    """The method is Satyajeeth Suresh Kannan's: https://github.com/NVIDIA/kvpress/pull/288."""

    factor: float = Field(gt=0, lt=1)
    min_repeats: Positive = 4
    joiners: bool = False  # demote them too, which is an ablation of the rule

    @property
    def title(self) -> str:
        return "structure demotion"

    def factors(self, prompt: ContextTokens, n_sinks: int) -> Tensor:
        tokens = prompt.tokens
        span = range(max(prompt.n_prefix, n_sinks), len(tokens) - prompt.n_question)
        kinds, counts = token_kinds(prompt.texts[: span.stop]), Counter(tokens[span.start : span.stop])
        repeated = (i for i in span if counts[tokens[i]] >= self.min_repeats)
        factors = torch.ones(len(tokens))
        structural = "punctuation", "whitespace", *["joiners"] * self.joiners
        factors[[i for i in repeated if kinds[i] in structural]] = self.factor
        return factors
