"""What scorers read of the passes so far, held so that a pass costs the same for one sequence as for many."""

from collections import defaultdict, deque
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvexp.engine.editor import Fed
from kvexp.engine.layer import Layer
from kvexp.engine.pages import on
from kvexp.engine.sequence import Sequence
from kvexp.errors import GuardError
from kvexp.presses.guards import check_scores
from kvexp.presses.scorers.base import Scorer


class Buffer:
    """One sequence's tokens, as rows of tensors `[layer, token, ...]` that it shares with its batch."""

    def __init__(self) -> None:
        self._entries: deque[tuple[Tensor, range]] = deque()
        self.length = 0

    def add(self, tensor: Tensor, rows: range) -> None:
        self._entries.append((tensor, rows))
        self.length += len(rows)

    def keep_last(self, count: int) -> None:
        while self.length > count:
            tensor, rows = self._entries.popleft()
            if left := rows[self.length - count :]:
                self._entries.appendleft((tensor, left))
            self.length -= len(rows) - len(left)

    @staticmethod
    def stack(buffers: list["Buffer"]) -> Tensor:
        """`[layer, sequence, token, ...]`, of buffers of one length."""
        tensors, wanted = {}, defaultdict(list)
        entries = (entry for buffer in buffers for entry in buffer._entries)
        for place, (tensor, row) in enumerate((tensor, row) for tensor, rows in entries for row in rows):
            tensors[id(tensor)] = tensor
            wanted[id(tensor)].append((row, place))
        chosen = {key: np.array(pairs).T for key, pairs in wanted.items()}
        found = torch.cat([x.index_select(1, on(x.device, chosen[key][0])) for key, x in tensors.items()], 1)
        order = np.concatenate([places for _, places in chosen.values()]).argsort()
        return found.index_select(1, on(found.device, order)).unflatten(1, (len(buffers), -1))


def packed(fed: Fed) -> list[range]:
    """Each sequence's rows in what `queries` and `token_scores` return."""
    return [range(*bounds) for bounds in pairwise(accumulate(map(len, fed.rows), initial=0))]


def queries(fed: Fed, numbers: list[int]) -> Tensor:
    """`[layer, token, head, group, channel]`"""
    device = fed.qkvs[numbers[0]].queries.device
    every = torch.stack([fed.qkvs[number].queries[..., 0, :].to(device) for number in numbers])
    return every.index_select(1, on(device, np.concatenate(fed.rows)))


def token_scores(scorer: Scorer, blanks: list[dict[int, Layer]], fed: Fed, sequences: list[Sequence]) -> Tensor:
    """`[layer, token, head]`: each sequence's tokens of this pass, scored as if they were all there is."""
    rows = [np.array(some) for some in fed.rows]
    positions = [np.arange(s.position - len(some), s.position) for some, s in zip(rows, sequences, strict=True)]
    if scorer.reads == "hidden":  # it scores each token on its own, so all sequences go at once
        rows, positions = [np.concatenate(rows)], [np.concatenate(positions)]
    device, found = fed.qkvs[next(iter(blanks[0]))].keys.device, []
    for layers, *both in zip(blanks, rows, positions, strict=False):
        indices = on(device, np.stack(both))
        scores = [scorer.run(_pass_layer(blank, fed, indices, int(both[1][-1]) + 1)) for blank in layers.values()]
        found.append(torch.stack([x.to(device) for x in scores]))
        shape = len(layers), fed.qkvs[next(iter(layers))].keys.shape[1], len(both[0])
        check_scores(found[-1].nan_to_num(), shape, list(layers))
    joined = torch.cat(found, 2)
    for sequence, some in zip(sequences, packed(fed), strict=True) if joined.isnan().any() else ():
        own = joined[..., some.start : some.stop]
        try:
            check_scores(own, own.shape, list(blanks[0]))
        except GuardError as error:  # that sequence's alone
            sequence.error = error.with_traceback(None)
    return joined.mT


def _pass_layer(blank: Layer, fed: Fed, indices: Tensor, end: int) -> Layer:
    qkv = fed.qkvs[blank.number]
    rows, positions = indices.to(qkv.keys.device)
    keys, values, asking, hidden = (
        x.index_select(0, rows).squeeze(-2).movedim(0, -2) for x in (qkv.keys, qkv.values, qkv.queries, qkv.hidden)
    )
    positions = positions.expand(keys.shape[:2])
    held: dict[str, Any] = {"keys": keys, "values": values, "queries": asking, "hidden": hidden}
    return replace(blank, **held, positions=positions, query_positions=positions, next_position=end)
