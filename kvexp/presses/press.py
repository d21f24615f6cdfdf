"""A whole press, applied to a prefilled context."""

import weakref
from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvexp.engine.prefill import Context, ContextTokens
from kvexp.errors import KvexpError, MeaninglessCell
from kvexp.presses import guards
from kvexp.presses.adjusters.base import Adjuster
from kvexp.presses.allocators.base import Allocator
from kvexp.presses.allocators.ranked import TopK
from kvexp.presses.budget import Budget, Ratio, n_kept
from kvexp.presses.compression import Compression, transformed
from kvexp.presses.decoding.base import DecodingRule, Eviction
from kvexp.presses.quantisers.base import Quantiser
from kvexp.presses.ranking import top
from kvexp.presses.scorers.base import Scorer
from kvexp.presses.scores import Scores
from kvexp.presses.scoring import Prefilled, blaming
from kvexp.presses.selection import select
from kvexp.presses.transforms.base import Transform


@dataclass(frozen=True, kw_only=True)
class Press:
    """With no parts, the uncompressed baseline."""

    scorer: Scorer | None = None  # as the allocator has prepared it
    adjusters: tuple[Adjuster, ...] = ()
    allocator: Allocator = TopK()  # noqa: RUF009 (frozen)
    transforms: tuple[Transform, ...] = ()
    decoding: DecodingRule | None = None
    quantiser: Quantiser | None = None  # of what the other parts leave
    prefill_chunk: int | None = None  # evict after every so many tokens of the prefill
    fault: str | None = None  # what its code raised before any work, which fails its own cells alone

    @property
    def uses_ratio(self) -> bool:
        return (self.scorer is not None and self.allocator.uses_ratio) or any(t.uses_ratio for t in self.transforms)

    @property
    def rankers(self) -> list[Scorer]:
        """The scorers that adjusters would act on."""
        scorers = [] if self.scorer is None else [self.scorer, *self.allocator.rescorers(self.scorer)]
        return [scorer.core for scorer in scorers + ([self.decoding.scorer] if self.decoding else [])]

    @property
    def unadjusted(self) -> "Press":
        return replace(self, adjusters=())

    @property
    def unquantised(self) -> "Press":
        return replace(self, quantiser=None)

    def effective(self, ratio: float | None) -> "Press":
        """Without what cannot act at this ratio, so that cells with equal results are equal."""
        cuts = self.scorer is not None and (ratio not in (0, 1) or not self.uses_ratio or not self.allocator.uses_ratio)
        press = self if cuts else replace(self, prefill_chunk=None)
        if not (self.adjusters and (cuts or self.decoding)):
            return press.unadjusted
        if all(scorer.by_position for scorer in self.rankers):
            raise MeaninglessCell(f"it ranks by position alone, so {self.adjusters[0].title} does not apply to it")
        return press

    def scorers(self, budget: Budget) -> list[Scorer]:
        """What to compute with the prefill. Ratios 0 and 1 need no scores."""
        try:
            with blaming("the press"):
                scorer, transforms = self.acting(budget.ratio)
                needed = [] if scorer is None else [scorer]
                needed += [s for s in (self.allocator.rescorers(scorer) if scorer else ()) if s.reads == "hidden"]
                return needed + [probe for part in (*transforms, self.decoding) if part for probe in part.probes()]
        except KvexpError:
            return []  # `compress` meets the same fault

    @property
    def holds_queries(self) -> bool:
        return self.scorer is not None and any(s.reads == "queries" for s in self.allocator.rescorers(self.scorer))

    @torch.no_grad()
    @blaming("the press")
    def compress(self, prefilled: Prefilled, budget: Budget) -> Compression:
        scorer, transforms = self.acting(budget.ratio)
        prefilled.add(self.scorers(budget), scorer is not None and self.holds_queries)
        for needed in self.scorers(budget):
            prefilled.values(needed)  # raises what it raised in the prefill
        context = prefilled.context
        numbers = context.model.architecture.compressible
        closed_book = self.uses_ratio and budget.ratio >= 1
        scores = None
        if scorer is None:
            keep = torch.full(context.shape, not closed_book, device=context.model.device)
        else:
            left = budget.reserving(sum(transform.appends(prefilled) for transform in transforms), context.n_tokens)
            scores = self._scores(prefilled, scorer, left)
            keep = select(scores, self.allocator, left)
        whole = context.cache
        compression = Compression(
            cache=whole.replacing({n: whole.layers[n].masked(mask) for n, mask in zip(numbers, keep, strict=True)}),
            keep=keep,
            counts=keep.sum(2),
            floors=budget.floors,
            scores=None if scores is None else scores.values,
            demoted=None if scores is None else scores.demoted,
        )
        if numbers and not closed_book:
            guards.check_not_empty(compression.counts, numbers)
            guards.check_finite(keep & context.once(guards.check_finite, lambda: _unsound(context)), numbers)
        for transform in transforms:
            compression = transformed(compression, transform, prefilled, budget)
        return compression

    @blaming("the press")
    def start_decoding(self, prefilled: Prefilled) -> Eviction | None:
        if self.decoding is None:
            return None
        factors = self._factors(prefilled.context, self.decoding.scorer)
        return self.decoding.start(prefilled, factors)

    def acting(self, ratio: Ratio) -> tuple[Scorer | None, list[Transform]]:
        """The parts that have anything to do at this ratio."""
        if self.fault is not None:
            raise KvexpError(self.fault)
        idle = self.uses_ratio and (ratio >= 1 or (ratio == 0 and self.allocator.uses_ratio))
        scorer = None if self.scorer is None or idle else self.scorer.at(ratio)
        return scorer, [transform for transform in self.transforms if not self.uses_ratio or transform.acts_at(ratio)]

    def factors(self, prompt: ContextTokens, scorer: Scorer) -> Tensor | None:
        """`[context token]`: what the adjusters scale this scorer's values by."""
        if not self.adjusters:
            return None
        n_tokens, product = len(prompt.tokens), torch.ones(len(prompt.tokens))
        for adjuster in self.adjusters:
            with blaming(adjuster.title):
                factors = adjuster.factors(prompt, scorer.ends(n_tokens, prompt.n_question).sinks)
            guards.check_factors(factors, n_tokens, adjuster.title)
            product *= factors.cpu()
        return product

    def _factors(self, context: Context, scorer: Scorer) -> Tensor | None:
        key = self.adjusters, scorer.ends(context.n_tokens, context.prompt.n_question).sinks
        factors = context.once(key, lambda: self.factors(context.prompt, scorer))
        return None if factors is None else factors.to(context.model.device)

    def _scores(self, prefilled: Prefilled, scorer: Scorer, budget: Budget) -> Scores:
        context = prefilled.context
        n_tokens, n_question = context.n_tokens, context.prompt.n_question
        # Ends that were shrunk for a short context take at most half of the budget.
        shrunk = scorer.ends(n_tokens, n_question) != scorer.protects(n_tokens, n_question)
        room = n_kept(n_tokens, budget.ratio) // 2 if shrunk else None

        def build() -> Scores:
            raw, numbers, floors = prefilled.values(scorer), context.model.architecture.compressible, Counter[str]()
            guards.check_scores(raw, context.shape, numbers)
            protected = scorer.protection(n_tokens, n_question, floors).to(raw.device)
            return Scores(
                source=weakref.proxy(prefilled),  # it holds these scores, and a cycle would keep its cache alive
                scorer=scorer,
                raw=raw,
                numbers=numbers,
                protected=protected if room is None else protected * top(protected, room),
                factors=self._factors(context, scorer),
                floors=floors,
            )

        return context.once((scorer, self.adjusters, room), build)


def _unsound(context: Context) -> Tensor:
    return context.stack([context.cache.layers[layer.number].unsound() for layer in context.layers])
