"""kvpress's DecodingPress: every so many passes, cut the cache back to a target."""

from dataclasses import dataclass, field
from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.functional import pad

from kvexp.engine.editor import CacheEditor, Fed
from kvexp.engine.sequence import Sequence
from kvexp.presses.allocators.base import Allocator
from kvexp.presses.allocators.ranked import AdaKV, TopK
from kvexp.presses.budget import Budget, n_kept
from kvexp.presses.component import Natural, Positive
from kvexp.presses.decoding import passes
from kvexp.presses.decoding.base import DecodingRule, Eviction, blank_layers
from kvexp.presses.decoding.cut import Cut, Member
from kvexp.presses.decoding.passes import Buffer
from kvexp.presses.scorers.base import refuse_replay
from kvexp.presses.scoring import Prefilled, as_failure


class Decoding(DecodingRule):
    allocator: Allocator = TopK()
    compression_interval: Positive = 512
    target_size: Positive = 2048
    target_compression_ratio: float | None = Field(None, ge=0, lt=1)  # of all tokens seen; overrides `target_size`
    hidden_states_buffer_size: Natural = 256  # earlier passes whose queries the scorer sees
    n_recent: Natural = 0  # the latest tokens are protected, whatever the scorer

    @model_validator(mode="after")
    def _can_run_on_a_cache(self) -> Self:
        refuse_replay(self.scorer, self)
        if type(self.allocator) not in (TopK, AdaKV):
            raise ValueError(f"while decoding, the allocator is TopK or AdaKV, not {type(self.allocator).__name__}")
        return self

    def most_pairs(self, n_tokens: int) -> int:
        ratio = self.target_compression_ratio
        target = self.target_size if ratio is None else n_kept(n_tokens, ratio)
        return min(n_tokens, target + self.compression_interval)

    @property
    def most_queries(self) -> int:
        return min(self.compression_interval, self.hidden_states_buffer_size + 1) * (self.scorer.reads == "queries")

    def start(self, prefilled: Prefilled, factors: Tensor | None) -> Eviction:
        return PeriodicEviction(self, blank_layers(prefilled), factors, self._known(prefilled))

    def _known(self, prefilled: Prefilled) -> Tensor | None:
        return prefilled.values(self.scorer) if self.scorer.reads == "hidden" else None


@dataclass(eq=False)
class PeriodicEviction(Eviction):
    rule: Decoding
    factors: Tensor | None
    by_origin: Tensor | None  # [layer, head, position]; for a scorer of hidden states, which scores a token once
    buffer: Buffer = field(default_factory=Buffer, init=False)  # the later tokens' scores, or else their queries
    n_passes: int = field(default=0, init=False)  # since the last cut. The question is one, and each later token.
    target: int = field(default=0, init=False)

    @property
    def room(self) -> int:
        return max(1, self.rule.compression_interval - self.n_passes) if self.target > 1 else 1

    def evict(self, evictions: list[Self], fed: Fed, caches: CacheEditor) -> None:
        self.observe(evictions, fed, caches.sequences)
        due = [e.count(s, len(rows)) for e, s, rows in zip(evictions, caches.sequences, fed.rows, strict=True)]
        over = [is_due and s.position > e.target for is_due, e, s in zip(due, evictions, caches.sequences, strict=True)]
        for eviction, sequence, is_over in zip(evictions, caches.sequences, over, strict=True):
            if is_over and eviction.by_origin is not None:
                eviction.file_scores(sequence.position)
        for indices, some in caches.split(
            e.cut_key if is_over else None for e, is_over in zip(evictions, over, strict=True)
        ):
            self._cut([evictions[index] for index in indices], some)
        for eviction in (eviction for eviction, is_due in zip(evictions, due, strict=True) if is_due):
            eviction.restart()

    def observe(self, evictions: list[Self], fed: Fed, sequences: list[Sequence]) -> None:
        scorer = self.rule.scorer
        if scorer.reads == "hidden":
            seen = passes.token_scores(scorer, [self.blanks], fed, sequences)
        elif scorer.reads == "queries":
            seen = passes.queries(fed, list(self.blanks))
        else:
            return
        for eviction, rows in zip(evictions, passes.packed(fed), strict=True):
            eviction.buffer.add(seen, rows)

    def count(self, sequence: Sequence, n_tokens: int) -> bool:
        """Take note of a pass, and say whether a cut is due."""
        rule, n_question = self.rule, len(sequence.question)
        if sequence.n_fed < n_question:
            return False
        is_question, ratio = sequence.n_fed == n_question, rule.target_compression_ratio
        self.n_passes += 1 if is_question else n_tokens
        self.target = rule.target_size if ratio is None else Budget(ratio, self.floors).kept(sequence.position)
        if self.by_origin is None and self.n_passes > rule.hidden_states_buffer_size + 1:
            self.buffer.keep_last(rule.hidden_states_buffer_size + 1)
        return self.n_passes >= rule.compression_interval or (n_question if is_question else 1) >= self.target

    @property
    def cut_key(self) -> tuple:
        """Equal for sequences that can be cut together."""
        return self.target, self.buffer.length

    def file_scores(self, end: int) -> None:
        assert self.by_origin is not None
        later = Buffer.stack([self.buffer])[:, 0].mT.to(self.by_origin.device)
        # Pairs that a transform appended have no hidden state, and are worth keeping.
        known = pad(self.by_origin, (0, end - later.shape[2] - self.by_origin.shape[2]), value=torch.inf)
        self.by_origin = torch.cat([known, later], 2)
        self.buffer.keep_last(0)

    def restart(self) -> None:
        self.n_passes = 0
        if self.by_origin is None:
            self.buffer.keep_last(0)

    def new_cut(self, members: list[Member], queries: Tensor | None) -> Cut:
        rule = self.rule
        return Cut(rule.scorer, rule.allocator, self.target, rule.n_recent, members, queries)

    def _cut(self, evictions: list[Self], caches: CacheEditor) -> None:
        members = [
            Member(e.blanks, s.position, (s.start + len(s.question)) * e.rule.protect_prompt, e.factors, e.by_origin)
            for e, s in zip(evictions, caches.sequences, strict=True)
        ]
        queries = Buffer.stack([e.buffer for e in evictions]) if evictions[0].buffer.length else None
        try:
            caches.rewrite(evictions[0].new_cut(members, queries).apply)
        except Exception as error:
            failure = as_failure(error, type(self.rule.scorer).__name__)
            if len(evictions) == 1:
                caches.sequences[0].error = failure.with_traceback(None)
            else:  # the fault may be one row's alone
                for [index], alone in caches.split(range(len(evictions))):
                    self._cut([evictions[index]], alone)
        else:
            for eviction, member in zip(evictions, members, strict=True):
                eviction.floors.update(member.floors)
