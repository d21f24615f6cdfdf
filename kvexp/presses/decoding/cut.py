"""One cut of several sequences' caches, layer by layer. Sequences take the place that layers have in a prefill."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kvexp.engine.cache import Pairs
from kvexp.engine.layer import Layer
from kvexp.engine.pages import on
from kvexp.presses import guards
from kvexp.presses.allocators.base import Allocator
from kvexp.presses.budget import Budget, Ratio
from kvexp.presses.scorers.base import Scorer
from kvexp.presses.scorers.rkv import RKV
from kvexp.presses.scorers.simple import KeyDiff, Knorm, StreamingLLM
from kvexp.presses.scorers.window import SnapKV
from kvexp.presses.scores import Scores
from kvexp.presses.selection import select

# These score a head from its own tensors alone, so many sequences pass for one with many heads. A subclass may not.
HEADWISE = (Knorm, KeyDiff, StreamingLLM, SnapKV, RKV)


@dataclass(frozen=True, eq=False)
class Member:
    blanks: dict[int, Layer]
    end: int  # its next position
    n_prompt: int  # tokens to protect at its start
    factors: Tensor | None  # [context token]
    by_origin: Tensor | None  # [layer, head, position], where tokens are scored as they come
    floors: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True, eq=False)
class Cut:
    scorer: Scorer
    allocator: Allocator
    target: int
    n_recent: int
    members: list[Member]
    queries: Tensor | None  # [layer, sequence, token, head, group, channel], of the latest tokens

    def apply(self, number: int, pairs: Pairs) -> Pairs:
        """`pairs` are compacted, and hold the members' heads in turn."""
        n_slots = pairs.keep.shape[1]
        if n_slots <= self.target:
            return pairs
        counts = np.reshape(pairs.keep.sum(1).tolist(), (len(self.members), -1))
        scores, budget = self.scores(number, pairs, counts), Budget.of_pairs(self.target, n_slots)
        kept = self.transform(number, pairs.masked(select(scores, self.allocator, budget).flatten(0, 1)), scores)
        if budget.floors:
            self._count_floors(scores, counts, budget.ratio)
        guards.check_finite((kept.unsound() & kept.keep).any()[None], (number,))
        return kept

    def transform(self, number: int, pairs: Pairs, scores: Scores) -> Pairs:
        """Alter `pairs`, which have just been masked."""
        return pairs

    def scores(self, number: int, pairs: Pairs, counts: np.ndarray) -> Scores:
        shape, origins = (*counts.shape, -1), pairs.origins.reshape(len(counts), -1)
        factors = None
        if self._factors is not None:
            factors = self._factors.to(origins.device).gather(1, origins.clamp(max=self._factors.shape[1] - 1))
        return Scores(
            scorer=self.scorer,
            raw=self._raw(number, pairs, counts).view(shape),
            numbers=(number,) * len(counts),
            protected=self._protected(pairs, counts).view(shape),
            factors=None if factors is None else factors.view(shape),
            valid=None if counts.min() == pairs.keep.shape[1] else pairs.keep.view(shape),
        )

    def layer(self, member: Member, number: int, pairs: Pairs) -> Layer:
        held: dict[str, Any] = {"keys": pairs.keys, "values": pairs.values, "positions": pairs.positions}
        return replace(member.blanks[number], **held, next_position=member.end)

    def _count_floors(self, scores: Scores, counts: np.ndarray, ratio: Ratio) -> None:
        """`select` counts them for all members together, so it is asked again for each."""
        tensors = {
            name: x for name in ("raw", "protected", "factors", "valid") if (x := getattr(scores, name)) is not None
        }
        for index in np.flatnonzero(counts.max(1) > self.target):
            own = replace(scores, numbers=scores.numbers[:1], **{name: x[index, None] for name, x in tensors.items()})
            select(own, self.allocator, Budget(ratio, self.members[index].floors))

    @cached_property
    def _factors(self) -> Tensor | None:
        """`[sequence, position]`, ending in a 1 that stands for all later tokens."""
        if all(member.factors is None for member in self.members):
            return None
        one = next(member.factors for member in self.members if member.factors is not None).new_ones(1)
        each = [one if member.factors is None else member.factors for member in self.members]
        return torch.cat([pad_sequence(each, batch_first=True, padding_value=1), one.expand(len(each), 1)], 1)

    def _raw(self, number: int, pairs: Pairs, counts: np.ndarray) -> Tensor:
        row, n_heads, device = list(self.members[0].blanks).index(number), counts.shape[1], pairs.keys.device
        if self.members[0].by_origin is not None:
            known = pad_sequence([member.by_origin[row].T for member in self.members])  # type: ignore[index]
            raw = known.flatten(1).T.to(device).gather(1, pairs.origins * pairs.keep)
            guards.check_scores(raw[None], (1, *pairs.keep.shape), (number,))
            return raw
        raw, queries, positions = torch.zeros(pairs.keep.shape, device=device), None, None
        if self.queries is not None:
            queries = self.queries[row].to(device).movedim(1, 3).flatten(0, 1)
            ends = np.repeat([member.end for member in self.members], n_heads)
            positions = on(device, ends[:, None] + np.arange(-queries.shape[2], 0))
        for rows in self._scored_together(number, counts):
            (sequence, head), count = divmod(int(rows[0]), n_heads), int(counts.flat[rows[0]])
            some = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else on(device, rows)
            layer = self.layer(self.members[sequence], number, pairs.map(lambda x: x[some, :count]))  # noqa: B023
            layer = replace(layer, heads=slice(head, head + len(rows)))
            if queries is not None and positions is not None:
                layer = replace(layer, queries=queries[some], query_positions=positions[some])
            found = self.scorer.at(Budget.of_pairs(self.target, int(counts[sequence].max())).ratio).run(layer)
            guards.check_scores(found[None], (1, len(rows), count), (number,))
            raw[some, :count] = found.to(device)
        return raw

    def _scored_together(self, number: int, counts: np.ndarray) -> list[np.ndarray]:
        """Rows of the pairs. A scorer is never shown an empty slot, nor a sequence that needs no cut."""
        rows = np.arange(counts.size).reshape(counts.shape)
        wanted = (counts.max(1, keepdims=True) > self.target) & (counts > 0)
        # A layer finds its learned sinks by taking its rows for whole sequences.
        is_aligned = self.members[0].blanks[number].model.sinks(number) is None or not np.ptp(counts, 1).any()
        if type(self.scorer) in HEADWISE and is_aligned:
            return [rows[wanted & (counts == count)] for count in np.unique(counts[wanted])]
        found = []
        for heads, lengths, asked in zip(rows, counts, wanted, strict=True):
            found += [heads] if asked.all() and np.ptp(lengths) == 0 else list(heads[asked, None])
        return found

    def _protected(self, pairs: Pairs, counts: np.ndarray) -> Tensor:
        """As `Protected.ranks`. The prompt comes after the latest tokens, and leaves a slot to the scores."""
        (lengths, which), device = np.unique(counts, return_inverse=True), pairs.keys.device
        ranks, floors = np.zeros((len(lengths), pairs.keep.shape[1]), np.int64), [Counter[str]() for _ in lengths]
        for row, length, acted in zip(ranks, lengths.tolist(), floors, strict=True):
            row[:length] = self.scorer.protection(length, 0, acted)
            latest = np.arange(max(0, length - self.n_recent), length)
            row[latest] = np.maximum(row[latest], latest + 1)
        for member, own, longest in zip(self.members, which.reshape(counts.shape), counts.max(1), strict=True):
            member.floors.update({name for index in own for name in floors[index]} if longest > self.target else ())
        protected = on(device, ranks[which.ravel()])
        if not any(member.n_prompt for member in self.members):
            return protected
        ends = on(device, np.repeat([member.n_prompt for member in self.members], counts.shape[1]))
        prompt = (pairs.origins < ends[:, None]) & pairs.keep & (protected == 0)
        fits = prompt & (prompt.cumsum(1) < self.target - (protected > 0).sum(1, keepdim=True))
        overflows = (prompt & ~fits).view(len(counts), -1).any(1).tolist()
        for member, overflow, longest in zip(self.members, overflows, counts.max(1), strict=True):
            member.floors.update(["long_prompt"] if overflow and longest > self.target else ())
        return torch.where(fits, 1, protected + (protected > 0))
