"""The kept pairs of many caches, in pages of one length, so that one attention call covers them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvexp.engine.attention import ALIGNMENT, as_bias, hidden_logit
from kvexp.engine.cache import Cache, Pairs
from kvexp.models.seam import state_bytes

if TYPE_CHECKING:
    from kvexp.engine.rounding import Rounding

# Short enough that a long context spreads over a device's processors.
PAGE_LENGTHS = np.arange(ALIGNMENT, 513, ALIGNMENT)
PAGE_OVERHEAD = 32  # what a page's queries and its merge cost, in slots
WORTH_A_COPY = 0.9  # share of the cost that new pages must get below


@dataclass(frozen=True, eq=False)
class Pages:
    """One layer. A head's pairs fill consecutive pages, in time order; heads follow each other, and then caches."""

    keys: Tensor  # [page, slot, channel]
    values: Tensor
    labels: Tensor  # [page, slot, 2]: the positions and origins of `Pairs`
    bias: Tensor  # [reader, page, slot]; the hidden logit where a reader has evicted the pair, or there is none
    counts: np.ndarray  # [cache, head], of pairs

    @property
    def length(self) -> int:
        return self.keys.shape[1]

    @cached_property
    def spans(self) -> np.ndarray:
        """`[cache, head]`: how many pages."""
        return -(-self.counts // max(self.length, 1))

    @cached_property
    def starts(self) -> np.ndarray:
        """`[cache, head]`: the first page."""
        return offsets(self.spans.ravel()).reshape(self.spans.shape)

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes + self.labels.nbytes + self.bias.nbytes

    def read(self, caches: np.ndarray, readers: np.ndarray) -> Pairs:
        """What each of these readers sees of its cache, as `[reader and head, slot]`."""
        counts, device = self.counts[caches].ravel(), self.keys.device
        first, ends = on(device, np.stack([self.starts[caches].ravel() * self.length, counts]))[..., None]
        ranks = torch.arange(counts.max(), device=device)
        slots = (first + ranks) * (ranks < ends)
        rows = on(device, np.minimum(readers, len(self.bias) - 1).repeat(self.counts.shape[1]))
        bias = self.bias.flatten(1)[rows[:, None], slots].masked_fill_(ranks >= ends, hidden_logit(self.bias.dtype))
        keys, values, labels = (x.flatten(0, 1)[slots] for x in (self.keys, self.values, self.labels))
        return as_pairs(keys, values, labels, bias)


class Choice(NamedTuple):
    """Some caches of `pages`, and for each the readers that go on."""

    pages: Pages
    caches: np.ndarray  # [cache], ascending
    readers: np.ndarray  # [cache, reader]


class SharedCache:
    """The caches of `members`, which differ only in their masks, without the pairs that none of them keeps."""

    def __init__(
        self,
        members: Sequence[Cache],
        tokens: Sequence[int] = (),
        stored: Callable[[int, Sequence[Pairs]], Sequence[Pairs]] = lambda number, same: same,
    ) -> None:
        """`tokens` are the context's, for drafts. `stored` may alter each layer of the members on its way in."""
        self.position, self.state = members[0].position, members[0].state
        self.text = "".join(map(chr, tokens))
        self.key = object()  # names this cache without keeping it alive
        layers = zip(*(member.layers for member in members), strict=True)
        self.layers = [_paged(stored(number, same)) for number, same in enumerate(layers)]
        self.rounding: Rounding | None = None
        self.recent: dict[int, Pairs] = {}  # by layer, pairs that will change: each sequence's tail starts with them
        self.nbytes = sum(pages.nbytes for pages in self.layers) + state_bytes(self.state)


def on(device: torch.device, array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).to(device)


def offsets(sizes: np.ndarray) -> np.ndarray:
    """Where each of several runs starts, when they lie end to end."""
    return sizes.cumsum() - sizes


def runs(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each element of runs that lie end to end: its run, and its place in that run."""
    owners = np.arange(len(sizes)).repeat(sizes)
    return owners, np.arange(len(owners)) - offsets(sizes)[owners]


def is_visible(bias: Tensor) -> Tensor:
    return bias > hidden_logit(bias.dtype) / 2


def as_pairs(keys: Tensor, values: Tensor, labels: Tensor, bias: Tensor) -> Pairs:
    keep = is_visible(bias)
    return Pairs(keys, values, keep, labels[..., 0].long(), labels[..., 1].long(), bias * keep)


def labels_of(pairs: Pairs) -> Tensor:
    return torch.stack([pairs.positions, pairs.origins], -1).int()


def bias_of(pairs: Pairs, keep: Tensor) -> Tensor:
    bias = as_bias(keep, pairs.keys.dtype)
    return bias if pairs.bias is None else bias + (pairs.bias * keep).to(bias.dtype)


def pack(choices: Sequence[Choice]) -> Pages:
    """The chosen caches in order, without the pairs that none of their readers sees."""
    found = [_Needed.of(choice) for choice in choices]
    counts = np.concatenate([needed.counts for needed in found])
    costs = (-(-counts // PAGE_LENGTHS[:, None])).sum(1) * (PAGE_LENGTHS + PAGE_OVERHEAD)
    first = choices[0].pages
    whole = len(choices) == 1 and len(counts) == first.counts.size and first.length in PAGE_LENGTHS
    if whole and costs.min() >= WORTH_A_COPY * len(first.keys) * (first.length + PAGE_OVERHEAD):
        return replace(first, bias=found[0].bias)
    parts = zip(*(needed.paged(int(PAGE_LENGTHS[costs.argmin()])) for needed in found), strict=True)
    keys, values, labels, bias = (
        torch.cat(same, axis) if len(same) > 1 else same[0] for same, axis in zip(parts, (0, 0, 0, 1), strict=True)
    )
    return Pages(keys, values, labels, bias, counts.reshape(-1, first.counts.shape[1]))


class _Needed(NamedTuple):
    """The pairs of a choice that some reader sees."""

    pages: Pages
    numbers: Tensor  # [chosen page]
    bias: Tensor  # [reader, chosen page, slot]
    mask: Tensor  # [chosen page, slot]
    counts: np.ndarray  # [cache and head]

    @staticmethod
    def of(choice: Choice) -> "_Needed":
        pages, caches, readers = choice
        spans, device = pages.spans[caches], pages.keys.device
        heads, ranks = runs(spans.ravel())
        numbers = on(device, pages.starts[caches].ravel()[heads] + ranks)
        rows = np.minimum(readers, len(pages.bias) - 1)[heads // spans.shape[1]].T
        bias = pages.bias[on(device, rows), numbers]
        mask = is_visible(bias.amax(0))
        return _Needed(pages, numbers, bias, mask, np.bincount(heads, mask.sum(1).cpu(), spans.size).astype(int))

    def paged(self, length: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        pages, device = self.pages, self.bias.device
        heads, ranks = runs(-(-self.counts // length))
        starts = offsets(self.counts)[heads]
        first, last = on(device, np.stack([starts + ranks * length, starts + self.counts[heads] - 1]))[..., None]
        wanted = first + torch.arange(length, device=device)
        # An empty slot repeats its head's last pair: hiding a NaN from another cache would not cancel it.
        chosen = self.mask.flatten().nonzero()[:, 0][wanted.minimum(last)]
        slots = (self.numbers[chosen // pages.length] * pages.length + chosen % pages.length).flatten()
        keys, values, labels = (
            x.flatten(0, 1).index_select(0, slots).unflatten(0, wanted.shape)
            for x in (pages.keys, pages.values, pages.labels)
        )
        bias = self.bias.flatten(1).index_select(1, chosen.flatten()).unflatten(1, wanted.shape)
        return keys, values, labels, bias.masked_fill_(wanted > last, hidden_logit(bias.dtype))


def _paged(members: Sequence[Pairs]) -> Pages:
    pairs = members[0]
    n_heads, n_slots = pairs.keep.shape
    bias = bias_of(pairs, torch.stack([member.keep for member in members]))
    by_head = Pages(
        pairs.keys.contiguous(), pairs.values.contiguous(), labels_of(pairs), bias, np.full((1, n_heads), n_slots)
    )
    return pack([Choice(by_head, np.zeros(1, int), np.arange(len(members))[None])])
