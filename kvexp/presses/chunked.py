"""Eviction during the prefill: each chunk attends to what has survived so far, and then competes with it.

Every cut is to the budget of the whole context, so a head never holds more than that and one chunk.
"""

import time
from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kvexp.engine.cache import Cache, Pairs
from kvexp.engine.layer import Layer
from kvexp.engine.prefill import ContextTokens, prefill
from kvexp.errors import MeaninglessCell
from kvexp.models.model import Model
from kvexp.presses import guards
from kvexp.presses.budget import Budget
from kvexp.presses.component import Component
from kvexp.presses.compression import Compression, by_origin, transformed
from kvexp.presses.press import Press
from kvexp.presses.scorers.base import ContextScorer, Scorer
from kvexp.presses.scores import Progress, Scores
from kvexp.presses.scoring import Prefilled, blaming, score_context
from kvexp.presses.selection import select


def check_chunks(press: Press) -> None:
    """Refuse a press that needs the whole context at once."""
    scorer, parts = press.scorer, (*press.transforms, press.decoding)
    assert scorer is not None
    needy: list[Component] = [scorer] if isinstance(scorer, ContextScorer) or scorer.core.query_aware else []
    needy += [press.allocator] if not vars(type(press.allocator)).get("cuts_in_chunks") else []
    needy += [transform for transform in press.transforms if transform.reads_evicted]
    needy += [part for part in parts if part and any(probe.reads != "hidden" for probe in part.probes())]
    if needy:
        raise MeaninglessCell(f"{needy[0].title} needs the whole context, so it cannot evict with prefill_chunk")


@torch.no_grad()
@blaming("the press")
def compress_in_chunks(
    press: Press, model: Model, prompt: ContextTokens, budget: Budget
) -> tuple[Prefilled, Compression]:
    """The context of the `Prefilled` holds the survivors alone."""
    scorer, transforms = press.acting(budget.ratio)
    n_tokens, numbers = len(prompt.tokens), model.architecture.compressible
    if scorer is None or press.prefill_chunk is None or n_tokens <= press.prefill_chunk:
        prefilled = score_context(model, prompt, press.scorers(budget), press.holds_queries)
        return prefilled, press.compress(prefilled, budget)

    began = time.perf_counter()
    reader = _Reader(model, prompt, scorer, press.scorers(budget), press.factors(prompt, scorer))
    cache, peak = None, 0
    for stop in [*range(press.prefill_chunk, n_tokens, press.prefill_chunk), n_tokens]:
        context = prefill(model, prompt, lambda layer: reader.visit(layer, cache), earlier=cache, stop=stop)  # noqa: B023
        scores, own = reader.scores(stop), Budget(budget.ratio)
        assert scores.valid is not None
        peak = max(peak, int(scores.valid.sum()))
        keep = select(scores, press.allocator, own)
        budget.floors.update(own.floors - budget.floors)  # the most of any cut
        guards.check_not_empty(keep.sum(2), numbers)
        whole = context.cache if cache is None else cache.followed_by(context.cache, model.architecture.windows)
        cache = whole.replacing(dict(zip(numbers, reader.cut(keep), strict=True)))
        layers = (cache.layers[number] for number in numbers)
        guards.check_finite(context.stack([(pairs.unsound() & pairs.keep).any() for pairs in layers]), numbers)
    assert cache is not None
    model.synchronize()
    survivors = tuple(_holding(layer, cache.layers[layer.number]) for layer in context.layers)
    context = replace(context, cache=cache, layers=survivors)
    prefilled = Prefilled.of(context, reader.tables, time.perf_counter() - began)
    protected = scorer.protection(n_tokens, prompt.n_question, Counter()).to(model.device)
    last = replace(scores, raw=reader.tables[scorer], protected=protected, factors=reader.factors)
    compression = Compression(
        cache=cache,
        keep=context.stack([by_origin(cache.layers[number], n_tokens) for number in numbers]),
        counts=keep.sum(2),
        floors=budget.floors,
        scores=last.values,
        demoted=last.demoted,
        peak_pairs=peak,
    )
    for transform in transforms:
        compression = transformed(compression, transform, prefilled, budget)
    return prefilled, compression


class _Reader:
    """Scores the survivors and each chunk together, layer by layer, while the chunk's queries exist."""

    def __init__(
        self, model: Model, prompt: ContextTokens, scorer: Scorer, scorers: list[Scorer], factors: Tensor | None
    ) -> None:
        self.prompt, self.scorer, self.numbers = prompt, scorer, model.architecture.compressible
        self.factors = None if factors is None else factors.to(model.device)
        shape = len(self.numbers), model.architecture.heads, len(prompt.tokens)
        self.tables = {each: torch.zeros(shape, device=model.device) for each in scorers}  # each token's latest score
        self.candidates: list[Pairs] = []

    def visit(self, chunk: Layer, earlier: Cache | None) -> None:
        row, start = self.numbers.index(chunk.number), chunk.next_position - chunk.n_tokens
        pairs = Pairs.whole(chunk.keys, chunk.values, start)
        if earlier is not None:
            pairs = earlier.layers[chunk.number].followed_by(pairs).compacted()
        self.candidates.append(pairs)
        for scorer, table in self.tables.items():
            if scorer.reads == "hidden" or scorer.needs_own_queries:  # a token keeps the score that it came with
                own = scorer.for_chunk(start == 0, chunk.next_position == len(self.prompt.tokens))
                table[row, :, start : chunk.next_position] = _checked(own, chunk)
                continue
            counts = pairs.keep.sum(1).tolist()
            even = min(counts) == max(counts)
            for heads in [slice(0, len(counts))] if even else [slice(head, head + 1) for head in range(len(counts))]:
                some = pairs.map(lambda x: x[heads, : counts[heads.start]])  # noqa: B023 (called at once)
                asking = {"queries": chunk.queries[heads], "query_positions": chunk.positions[heads]}
                layer = replace(_holding(chunk, some), heads=heads, **asking)
                table[row, heads].scatter_(1, some.origins.to(table.device), _checked(scorer, layer).to(table.device))

    def scores(self, n_read: int) -> Scores:
        """`[layer, head, slot]`, as long as the longest head."""
        table, floors = self.tables[self.scorer], Counter[str]()
        valid, origins = (
            pad_sequence([getattr(pairs, name).T.to(table.device) for pairs in self.candidates], True).mT
            for name in ("keep", "origins")
        )
        n_question = self.prompt.n_question_before(n_read)
        counts, which = valid.sum(2).unique(return_inverse=True)
        if self.scorer.reads == "hidden":  # its window is a share of the context, and not of the survivors
            ends = self.scorer.ends(len(self.prompt.tokens), n_question)
            ranks = [ends.ranks(count, Counter()) for count in counts.tolist()]
            floors.update(ends.floors)
        else:
            ranks = [self.scorer.protection(count, min(count, n_question), floors) for count in counts.tolist()]
        return Scores(
            scorer=self.scorer,
            raw=table.gather(2, origins),
            numbers=self.numbers,
            protected=pad_sequence(ranks, True).to(table.device)[which],
            factors=None if self.factors is None else self.factors[origins],
            valid=valid,
            floors=Counter(floors.keys()),
            progress=Progress(origins, n_read, len(self.prompt.tokens)),
        )

    def cut(self, keep: Tensor) -> list[Pairs]:
        candidates, self.candidates = self.candidates, []
        both = zip(candidates, keep, strict=True)
        return [pairs.masked(mask[:, : pairs.keep.shape[1]]).compacted() for pairs, mask in both]


def _holding(layer: Layer, pairs: Pairs) -> Layer:
    return replace(layer, keys=pairs.keys, values=pairs.values, positions=pairs.positions)


def _checked(scorer: Scorer, layer: Layer) -> Tensor:
    with blaming(scorer.title):
        scores = scorer.run(layer)
    guards.check_scores(scores[None], (1, *layer.keys.shape[:2]), (layer.number,))
    return scores
