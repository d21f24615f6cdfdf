"""Scores for a cache that is being decoded from."""

from collections import Counter, deque
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvexp.engine.cache import Pairs
from kvexp.engine.layer import Layer
from kvexp.engine.prefill import Context
from kvexp.models.model import QKV
from kvexp.presses.guards import check_scores
from kvexp.presses.scorers.base import Scorer
from kvexp.presses.scores import Scores
from kvexp.presses.scoring import Prefilled


def blank_layers(context: Context) -> dict[int, Layer]:
    """Hollow copies by number, which let the uncompressed context be freed."""
    nothing = torch.empty(0)
    hollow = (replace(layer, keys=nothing, values=nothing, queries=None, n_question=0) for layer in context.layers)
    return {layer.number: layer for layer in hollow}


def pass_layer(blank: Layer, qkv: QKV, end: int) -> Layer:
    """The tokens of one pass, as if they were all."""
    pairs = Pairs.whole(qkv.keys[0], qkv.values[0], end - qkv.keys.shape[2])
    filled = _filled(blank, pairs, end)
    return replace(filled, queries=qkv.queries[0], query_positions=filled.positions, hidden=qkv.hidden[0])


def _filled(blank: Layer, pairs: Pairs, end: int) -> Layer:
    return replace(blank, keys=pairs.keys, values=pairs.values, positions=pairs.positions, next_position=end)


class RunningScorer:
    """Holds what a scorer reads of the passes so far: their queries or, for hidden states, each token's score."""

    def __init__(
        self, scorer: Scorer, prefilled: Prefilled, structural: Tensor | None, demotion: float, passes: int
    ) -> None:
        self.scorer, self.structural, self.demotion = scorer, structural, demotion
        self.blanks = blank_layers(prefilled.context)
        self.recent: deque[tuple[dict[int, Tensor], Tensor]] = deque(maxlen=passes)  # queries by layer, positions
        self.by_origin: dict[int, Tensor] = {}  # [head, position]
        if scorer.reads == "hidden":
            self.by_origin = dict(zip(self.blanks, prefilled.values(scorer), strict=True))

    def observe(self, qkvs: list[QKV], end: int) -> None:
        start = end - qkvs[0].keys.shape[2]
        if self.scorer.reads == "queries":
            queries = {number: qkvs[number].queries[0].clone() for number in self.blanks}
            self.recent.append((queries, torch.arange(start, end)))
        for number, known in self.by_origin.items():
            new = pass_layer(self.blanks[number], qkvs[number], end)
            # Pairs that a transform appended have no hidden state, and are worth keeping.
            known = pad(known, (0, start - known.shape[1]), value=torch.inf)
            self.by_origin[number] = torch.cat([known, self.scorer.score(new).float().to(known.device)], 1)

    def scores(self, number: int, pairs: Pairs, end: int) -> Scores:
        """For one layer whose `pairs` are compacted."""
        counts = pairs.keep.sum(1).tolist()
        n_heads, n_slots = pairs.keep.shape
        even = min(counts) == n_slots
        raw = torch.zeros(n_heads, n_slots, device=pairs.keys.device)
        protected = torch.zeros_like(raw, dtype=torch.long)
        floors: Counter[str] = Counter()
        for heads in [slice(0, n_heads)] if even else [slice(head, head + 1) for head in range(n_heads)]:
            if count := counts[heads.start]:
                part = Pairs(*(tensor[heads, :count] for tensor in pairs.parts()))
                found = self._score(number, part, heads, end)
                check_scores(found[None], (1, *part.keep.shape), (number,))
                raw[heads, :count], protected[heads, :count] = found, self.scorer.protection(count, 0, floors)
        structural = None
        if self.structural is not None:
            structural = pad(self.structural.to(raw.device), (0, end))[pairs.origins][None]
        return Scores(
            scorer=self.scorer,
            raw=raw[None],
            numbers=(number,),
            protected=protected[None],
            structural=structural,
            demotion=self.demotion,
            valid=None if even else pairs.keep[None],
            floors=floors,
        )

    def layer(self, number: int, pairs: Pairs, end: int, heads: slice = slice(None)) -> Layer:
        """The view of `pairs`, which hold the given heads, with the buffered queries."""
        layer = replace(_filled(self.blanks[number], pairs, end), heads=heads)
        if not self.recent:
            return layer
        queries = torch.cat([by_layer[number][heads] for by_layer, _ in self.recent], 2)
        positions = torch.cat([positions for _, positions in self.recent]).to(queries.device)
        return replace(layer, queries=queries, query_positions=positions.expand(len(queries), -1))

    def _score(self, number: int, pairs: Pairs, heads: slice, end: int) -> Tensor:
        if self.by_origin:
            return self.by_origin[number][heads].to(pairs.origins.device).gather(1, pairs.origins)
        return self.scorer.score(self.layer(number, pairs, end, heads))
