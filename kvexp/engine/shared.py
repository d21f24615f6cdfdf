"""Keys and values held once for all the cells that read them, without the pairs that none of them keeps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvexp.engine.attention import Attended, as_bias, attend, hidden_logit
from kvexp.engine.cache import Cache, Pairs, kept_first, take
from kvexp.models.architecture import Architecture

# Heads that keep different counts are padded to one length while that costs less than this; beyond, they are paged.
PADDING_LIMIT = 1.15
# Among several cells, a copy is made only if it is smaller than this share of the original.
COPY_LIMIT = 0.9


@dataclass(frozen=True, eq=False)
class Block:
    """One layer, in pages of equal length. Each page holds pairs of one head."""

    keys: Tensor  # [page, slot, channel]
    values: Tensor
    bias: Tensor | None  # [page, member, slot]; None where every member sees everything
    owners: Tensor | None = None  # [page], each page's head; None where page and head are the same
    foreign: Tensor | None = None  # [head, page, 1, 1], a bias that hides other heads' pages

    def for_members(self, members: Tensor) -> "Block":
        if self.bias is None or self.bias.shape[1] == 1:
            return self
        n_slots = self.bias.shape[2]
        aligned = self.bias.as_strided((*self.bias.shape[:2], self.bias.stride(1)), self.bias.stride())
        return replace(self, bias=aligned.index_select(1, members.to(self.bias.device))[..., :n_slots])

    def attend(self, architecture: Architecture, queries: Tensor) -> Attended:
        """`queries` is `[head, group, member, channel]`."""
        if self.owners is None or self.foreign is None:
            return attend(architecture, queries, self.keys, self.values, bias=self.bias)
        output, lse = attend(architecture, queries.index_select(0, self.owners), self.keys, self.values, bias=self.bias)
        lse = lse + self.foreign
        total = lse.logsumexp(1)
        mixed = (lse.softmax(1)[..., None] * output).sum(1)
        return Attended(mixed.to(output.dtype), total)


class SharedCache:
    """The caches of `members`, which must differ only in their masks.

    With `editable`, a member's cache can be read back, which compression while decoding needs.
    """

    def __init__(self, members: Sequence[Cache], editable: bool = False) -> None:
        first = members[0]
        self.position, self.long = first.position, first.long
        keeps = [torch.stack([member.layers[n].keep for member in members], 1) for n in range(len(first.layers))]
        device = keeps[0].device
        # One transfer for all layers: how many pairs each head's members keep between them, and all keep.
        counts = torch.stack([torch.stack([k.any(1).sum(1), k.all(1).sum(1)]).to(device) for k in keeps]).tolist()
        self.blocks: list[Block] = []
        self._labels: list[tuple[Tensor, Tensor]] = []
        for pairs, keep, (needed, common) in zip(first.layers, keeps, counts, strict=True):
            index, owners, filled = _layout(keep.any(1), needed, pageable=not editable, shared=len(members) > 1)
            parts = [pairs.keys, pairs.values, keep.mT] + ([pairs.positions, pairs.origins] if editable else [])
            if owners is not None:
                parts = [part[owners[:, None], index] for part in parts]
            elif index is not None:
                parts = [take(part, index) for part in parts]
            keys, values, visible = parts[0], parts[1], parts[2].mT
            if filled is not None:
                visible = visible & filled[:, None]
            unmasked = not editable and owners is None and min(common) == keys.shape[1]
            foreign = None
            if owners is not None:
                heads = torch.arange(len(keep), device=owners.device)
                foreign = torch.where(heads[:, None] == owners, 0, -2e30)[..., None, None]
            self.blocks.append(Block(keys, values, None if unmasked else as_bias(visible, keys.dtype), owners, foreign))
            if editable:
                self._labels.append((parts[3], parts[4]))

    @cached_property
    def nbytes(self) -> int:
        tensors = (x for block in self.blocks for x in (block.keys, block.values, block.bias) if x is not None)
        return sum(x.untyped_storage().nbytes() for x in tensors)

    def member(self, index: int) -> Cache:
        layers = []
        for block, (positions, origins) in zip(self.blocks, self._labels, strict=True):
            assert block.bias is not None
            layers.append(Pairs(block.keys, block.values, block.bias[:, index] == 0, positions, origins))
        return Cache(tuple(layers), self.position, self.long)

    def hide(self, number: int, start: int, evicted: Tensor) -> None:
        """For every member: `evicted` is `[head, token]`, for the tokens that entered from `start` on."""
        bias, origins = self.blocks[number].bias, self._labels[number][1]
        assert bias is not None
        hit = pad(evicted.to(bias.device), (1, 1)).gather(1, (origins - (start - 1)).clamp_(0, evicted.shape[1] + 1))
        bias.masked_fill_(hit[:, None], hidden_logit(bias.dtype))


def _layout(
    needed: Tensor, counts: list[int], pageable: bool, shared: bool
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Which slots to hold `[page, slot]`, each page's head, and which of them are real. None means no change."""
    n_heads, n_slots = needed.shape
    longest, total = max(counts), sum(counts)
    if longest * n_heads <= total * PADDING_LIMIT or not pageable or (shared and longest * n_heads <= total * 1.5):
        worthwhile = longest < n_slots * (COPY_LIMIT if shared else 1)
        return kept_first(needed, longest) if worthwhile else None, None, None
    # The longest pages that waste little enough. Length 1 wastes nothing, so there always is one.
    length = longest
    while sum(-count % length for count in counts) > total * (PADDING_LIMIT - 1):
        length = min(length - 1, length * 15 // 16)
    pages = [(head, start, count) for head, count in enumerate(counts) for start in range(0, count, length)]
    owners, starts, ends = torch.tensor(pages, device=needed.device).T
    ranks = starts[:, None] + torch.arange(length, device=needed.device)
    index = kept_first(needed, longest)[owners[:, None], ranks.clamp(max=longest - 1)]
    return index, owners.contiguous(), ranks < ends[:, None]
