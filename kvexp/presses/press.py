"""A whole press, applied to a scored context."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from kvexp.engine.cache import Cache
from kvexp.engine.prefill import Context
from kvexp.presses import guards
from kvexp.presses.allocators.base import Allocator
from kvexp.presses.allocators.ranked import TopK
from kvexp.presses.budget import Budget
from kvexp.presses.decoding.base import DecodingRule, Eviction
from kvexp.presses.scorers.base import Scorer
from kvexp.presses.scores import Scores
from kvexp.presses.scoring import Prefilled
from kvexp.presses.selection import select
from kvexp.presses.structure import structural
from kvexp.presses.transforms.base import Transform


@dataclass(frozen=True, eq=False)
class Compression:
    cache: Cache
    keep: Tensor  # [layer, head, context token]
    counts: Tensor  # [layer, head], with any pairs that a transform appended
    floors: Counter[str]
    demoted: Tensor | None  # [context token]
    pair_share: float  # of each pair's channels


@dataclass(frozen=True, kw_only=True)
class Press:
    """With no parts, the uncompressed baseline."""

    scorer: Scorer | None = None  # as the allocator has prepared it
    allocator: Allocator = TopK()  # noqa: RUF009 (frozen)
    transform: Transform | None = None
    decoding: DecodingRule | None = None
    structure_demotion: float = 0.0
    structure_min_repeats: int = 4

    @property
    def uses_ratio(self) -> bool:
        return (self.scorer is not None and self.allocator.uses_ratio) or bool(
            self.transform and self.transform.uses_ratio
        )

    @property
    def rankers(self) -> list[Scorer]:
        """The scorers that demotion would act on."""
        scorers = [] if self.scorer is None else [self.scorer, *self.allocator.rescorers(self.scorer)]
        return [scorer.core for scorer in scorers + ([self.decoding.scorer] if self.decoding else [])]

    def scorers(self, budget: Budget) -> list[Scorer]:
        """What to compute with the prefill. Ratios 0 and 1 need no scores."""
        needed: list[Scorer] = []
        scorer, transform = self._acting(budget)
        if scorer is not None:
            needed += [scorer, *(other for other in self.allocator.rescorers(scorer) if other.reads == "hidden")]
        return needed + [probe for part in (transform, self.decoding) if part for probe in part.probes()]

    @property
    def holds_queries(self) -> bool:
        return self.scorer is not None and any(s.reads == "queries" for s in self.allocator.rescorers(self.scorer))

    @torch.no_grad()
    def compress(self, prefilled: Prefilled, budget: Budget) -> Compression:
        context = prefilled.context
        scorer, transform = self._acting(budget)
        numbers = context.model.architecture.compressible
        closed_book = self.uses_ratio and budget.ratio >= 1
        appended = transform.appends(prefilled) if transform else 0
        demoted = None
        if scorer is not None:
            scores = self._scores(prefilled, scorer)
            keep = select(scores, self.allocator, budget.reserving(appended, context.n_tokens))
            demoted = scores.demoted
        else:
            keep = torch.full(context.shape, not closed_book, device=context.model.device)
        whole = context.cache
        cache = whole.replacing({n: whole.layers[n].masked(mask) for n, mask in zip(numbers, keep, strict=True)})
        counts = keep.sum(2)
        if transform is not None:
            cache, expected = transform.apply(cache, prefilled, budget), counts + appended
            counts = context.stack([cache.layers[number].keep.sum(1) for number in numbers])
            guards.check_not_empty(counts - appended, numbers)
            guards.check_transformed(counts, expected, numbers)
            unsound = [(pairs.unsound() & pairs.keep).any() for pairs in (cache.layers[n] for n in numbers)]
            guards.check_finite(context.stack(unsound), numbers)
        elif numbers and not closed_book:
            guards.check_not_empty(counts, numbers)
            guards.check_finite(keep & context.once(guards.check_finite, lambda: _unsound(context)), numbers)
        share = transform.pair_share(prefilled, budget) if transform else 1.0
        return Compression(cache, keep, counts, budget.floors, demoted, share)

    def start_decoding(self, prefilled: Prefilled) -> Eviction | None:
        if self.decoding is None:
            return None
        return self.decoding.start(
            prefilled, self._structural(prefilled.context, self.decoding.scorer), self.structure_demotion
        )

    def _acting(self, budget: Budget) -> tuple[Scorer | None, Transform | None]:
        """The parts that have anything to do at this ratio."""
        if self.uses_ratio and budget.ratio >= 1:
            return None, None
        idle = self.uses_ratio and budget.ratio == 0
        scorer = None if self.scorer is None or (idle and self.allocator.uses_ratio) else self.scorer.at(budget.ratio)
        return scorer, self.transform if self.transform and (not idle or self.transform.acts_at_ratio_0) else None

    def _scores(self, prefilled: Prefilled, scorer: Scorer) -> Scores:
        context = prefilled.context

        def build() -> Scores:
            raw, numbers, floors = prefilled.values(scorer), context.model.architecture.compressible, Counter[str]()
            guards.check_scores(raw, context.shape, numbers)
            return Scores(
                source=prefilled,
                scorer=scorer,
                raw=raw,
                numbers=numbers,
                protected=scorer.protection(context.n_tokens, context.prompt.n_question, floors).to(raw.device),
                structural=self._structural(context, scorer),
                demotion=self.structure_demotion,
                floors=floors,
            )

        return context.once((scorer, self.structure_demotion, self.structure_min_repeats), build)

    def _structural(self, context: Context, scorer: Scorer) -> Tensor | None:
        if not self.structure_demotion:
            return None
        prompt, repeats = context.prompt, self.structure_min_repeats
        sinks = scorer.protects(context.n_tokens, prompt.n_question).sinks
        span = range(max(prompt.n_prefix, sinks), context.n_tokens - prompt.n_question)
        return context.once(
            (span, repeats), lambda: structural(prompt.tokens, prompt.texts, span, repeats).to(context.model.device)
        )


def _unsound(context: Context) -> Tensor:
    return context.stack([context.cache.layers[layer.number].unsound() for layer in context.layers])
