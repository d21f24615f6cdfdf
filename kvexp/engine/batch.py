"""One forward pass for many sequences, over many shared caches."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from kvexp.engine.attention import Attended, as_bias, attend, merge
from kvexp.engine.shared import Block, SharedCache
from kvexp.engine.tails import Tails
from kvexp.models.model import QKV, Model


@dataclass(eq=False)
class Seat:
    """A sequence's place in a batch."""

    shared: SharedCache
    member: int
    length: int = field(default=0, init=False)  # of its tail
    has_own_cache: bool = field(default=False, init=False)  # no other seat reads `shared`

    @property
    def position(self) -> int:
        return self.shared.position + self.length


class _Group(NamedTuple):
    shared: SharedCache
    span: slice  # of the seats, once they are sorted by group
    blocks: list[Block]  # with one mask for each of those seats


class Batch:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.seats: list[Seat] = []  # in the order of the tails' slots
        self.tails = Tails(len(model.architecture.windows))
        self._blocks: dict[SharedCache, tuple[list[int], list[Block]]] = {}

    @property
    def nbytes(self) -> int:
        return self.tails.nbytes + sum(shared.nbytes for shared in {seat.shared for seat in self.seats})

    def remove(self, slot: int) -> None:
        """The last seat takes the slot."""
        last = self.seats.pop()
        if slot < len(self.seats):
            self.tails.move(len(self.seats), slot, last.length)
            self.seats[slot] = last
        live = {seat.shared for seat in self.seats}
        self._blocks = {shared: blocks for shared, blocks in self._blocks.items() if shared in live}
        if not self.seats:
            self.tails = Tails(len(self.model.architecture.windows))

    def feed(self, tokens: list[list[int]], qkvs: list[QKV] | None = None) -> Tensor:
        """Feed the last `len(tokens)` seats, and return their next logits. `qkvs` collects each layer's inputs."""
        model, architecture, device = self.model, self.model.architecture, self.model.device
        slots = slice(len(self.seats) - len(tokens), len(self.seats))
        seats = self.seats[slots]
        width = max(map(len, tokens))
        # Padding goes on the right, where causality hides it until later tokens overwrite it.
        inputs = torch.tensor([row + row[-1:] * (width - len(row)) for row in tokens], device=device)
        offsets = torch.tensor([seat.length for seat in seats], device=device)[:, None] + torch.arange(
            width, device=device
        )
        positions = offsets + torch.tensor([seat.shared.position for seat in seats], device=device)[:, None]
        where = torch.arange(slots.start, slots.stop, device=device)[:, None], offsets
        length = max(seat.length for seat in seats) + width
        age = offsets[..., None] - torch.arange(length, device=device)  # [seat, token, tail token]
        tail_bias = {
            window: as_bias(
                ((age >= 0) & (age < (window or length))).repeat_interleave(architecture.heads, 0), model.dtype
            )
            for window in set(architecture.windows)
        }
        groups, order = self._groups(seats)
        by_group = torch.tensor(order, device=device)
        by_slot = by_group.argsort()

        def attention(qkv: QKV) -> Tensor:
            if qkvs is not None:
                qkvs.append(qkv)
            window, here = architecture.windows[qkv.number], qkv.queries.device
            keys, values = self.tails.write(qkv.number, slots, where, length, qkv.keys, qkv.values)
            own = attend(architecture, qkv.queries.flatten(0, 1), keys, values, bias=tail_bias[window].to(here))
            # [head, group and token, seat, channel]
            queries = qkv.queries.index_select(0, by_group.to(here)).flatten(2, 3).permute(1, 2, 0, 3)
            if window is None:
                parts = [g.blocks[qkv.number].attend(architecture, queries[:, :, g.span]) for g in groups]
            else:
                ages = offsets[by_group].to(here)
                parts = [self._slide(g.blocks[qkv.number], queries[:, :, g.span], ages[g.span], window) for g in groups]
            output, lse = (
                torch.cat([x.movedim(2, 0) for x in pieces]).index_select(0, by_slot.to(here)).reshape(like.shape)
                for pieces, like in zip(zip(*parts, strict=True), own, strict=True)
            )
            return merge(own, Attended(output, lse)).output.unflatten(0, (len(seats), -1))

        hidden = model.run(inputs, positions, attention, long=seats[0].shared.long)
        assert hidden is not None
        for seat, row in zip(seats, tokens, strict=True):
            seat.length += len(row)
        return model.logits(hidden[range(len(seats)), [len(row) - 1 for row in tokens]])

    def _groups(self, seats: list[Seat]) -> tuple[list[_Group], list[int]]:
        sharers: dict[SharedCache, list[int]] = {}
        for index, seat in enumerate(seats):
            sharers.setdefault(seat.shared, []).append(index)
        groups, order = [], list[int]()
        for shared, indices in sharers.items():
            indices.sort(key=lambda index: seats[index].member)
            members = [seats[index].member for index in indices]
            if shared not in self._blocks or self._blocks[shared][0] != members:
                chosen = torch.tensor(members, device=self.model.device)
                self._blocks[shared] = members, [block.for_members(chosen) for block in shared.blocks]
            groups.append(_Group(shared, slice(len(order), len(order) + len(indices)), self._blocks[shared][1]))
            order += indices
        return groups, order

    def _slide(self, block: Block, queries: Tensor, offsets: Tensor, window: int) -> Attended:
        """A sliding layer holds the latest tokens unmasked, and each token of the pass sees a different part."""
        n_heads, _, n_seats, _ = queries.shape
        age = offsets.T.flatten()[:, None] + torch.arange(block.keys.shape[1], 0, -1, device=offsets.device)
        rows = queries.unflatten(1, (-1, offsets.shape[1])).flatten(2, 3)  # [head, group, token and seat, channel]
        bias = as_bias(age[None] < window, queries.dtype)
        output, lse = attend(self.model.architecture, rows, block.keys, block.values, bias=bias)
        return Attended(output.reshape(queries.shape), lse.reshape(n_heads, -1, n_seats))
