"""What the scheduler is asked, and what it gives back."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from kvexp.config import SamplingSettings
from kvexp.data.rows import Row
from kvexp.library.compression import CompressedCache
from kvexp.library.footprint import Footprint
from kvexp.library.policy import UNCOMPRESSED, Policy
from kvexp.models.prompts import Prompt, PromptStyle


@dataclass(frozen=True, eq=False, kw_only=True)
class GenerationRequest:
    """One answer to one row under one policy."""

    row: Row
    style: PromptStyle
    policy: Policy
    sampling: SamplingSettings
    seed: int = 0
    sample: int = 0
    fidelity: bool = False
    partial: tuple[int, ...] = ()  # the start of the answer
    caches: Mapping[Policy, CompressedCache] = field(default_factory=dict)  # spare the prefill, if they serve
    keeps_caches: bool = False  # hand them back with the completion

    @property
    def policies(self) -> list[Policy]:
        return [self.policy, UNCOMPRESSED] if self.fidelity else [self.policy]

    @property
    def noise(self) -> int:
        """The seed of its draws. Neither the policy nor its earlier answers enter it, so that cells are paired."""
        row = self.row
        asked = [self.seed, row.context_key, [question for question, _ in row.history], row.question, self.sample]
        return int.from_bytes(hashlib.sha256(json.dumps(asked).encode()).digest()[:8]) >> 1


class Answer(str):
    """The text after any reasoning, and how it came about."""

    reasoning: str | None
    token_ids: list[int]  # of the reasoning too
    cut_off: bool  # by `max_new_tokens`
    first_token_logprobs: dict[int, float]  # the five likeliest
    keep: Tensor  # [layer, head, context token], when the answer ended
    peak_cache_bytes: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Completion:
    request: GenerationRequest
    prompt: Prompt
    answer: Answer  # the reference, if that was fed
    footprint: Footprint
    seconds: dict[str, float]
    nll: float | None  # these three are means over tokens
    kl: float | None
    top1: float | None
    caches: Mapping[Policy, CompressedCache]


@dataclass(frozen=True, eq=False)
class Failure:
    request: GenerationRequest
    reason: str
