"""What a scorer sees of one layer."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from kvexp.engine.attention import Tile, attend, logits
from kvexp.engine.cache import take
from kvexp.models.linear import product
from kvexp.models.model import Model
from kvexp.models.rope import Rope

QUERIES_AT_ONCE = 128


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    """Tokens are always in time order, at their true positions, even when they are a chunk or a set of survivors."""

    model: Model
    rope: Rope
    number: int  # in the model
    keys: Tensor  # [head, token, channel], after RoPE
    values: Tensor
    positions: Tensor  # [head, token]
    next_position: int
    # These three are None outside the prefill, unless the scorer's `reads` names them.
    queries: Any = None  # [head, group, query, channel], after RoPE; of the latest tokens
    query_positions: Any = None  # [head, query]
    hidden: Any = None  # [token, width], the attention block's input
    heads: slice = field(default_factory=lambda: slice(None))  # which of the layer's KV heads these are
    n_question: int = 0  # tokens at the end that are the question
    fingerprint: int = 0  # of the context's tokens
    memo: dict = field(default_factory=dict, init=False)

    @property
    def n_tokens(self) -> int:
        return self.keys.shape[1]

    @property
    def has_own_queries(self) -> bool:
        """One query for every token, as in a prefill."""
        return self.query_positions is self.positions

    @property
    def sinks(self) -> Tensor | None:
        """`[head, group]`: learned logits that join the softmax, in a model that has them."""
        if (sinks := self.model.sinks(self.number)) is None:
            return None
        # The heads of several sequences may follow each other.
        return sinks[(torch.arange(len(self.keys), device=sinks.device) + (self.heads.start or 0)) % len(sinks)]

    def once[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Share a result among the scorers of this layer."""
        if key not in self.memo:
            self.memo[key] = compute()
        return self.memo[key]

    def generator(self, seed: int) -> torch.Generator:
        """A CPU generator that depends on the seed, the context and this view, but not on row order or batch."""
        state = (seed, self.fingerprint, self.number, self.next_position, self.n_tokens, self.heads.start or 0)
        return torch.Generator().manual_seed(hash(state) % 2**63)

    def attention(self, last: int) -> Tensor:
        """`[head, group, query, token]`: the attention weights of the last queries, in float32."""
        return self._attention(slice(max(0, self.queries.shape[2] - last), None))

    def received_attention(self) -> Tensor:
        """`[head, token]`: the attention from all queries, summed over them and averaged over the group."""
        total, sinks = torch.zeros(self.keys.shape[:2], device=self.keys.device), self.sinks

        def visit(tile: Tile) -> None:
            lse = tile.lse if sinks is None else torch.logaddexp(tile.lse, sinks[tile.heads, :, None])
            factor = (tile.peak - lse).exp().flatten(1)[:, None]
            total[tile.heads, tile.keys] += (factor @ tile.weights.flatten(1, 2))[:, 0]

        if self.has_own_queries:
            attend(self.model.architecture, self.queries, self.keys, self.values, causal=True, visit=visit)
        else:
            for start in range(0, self.queries.shape[2], QUERIES_AT_ONCE):
                total += self._attention(slice(start, start + QUERIES_AT_ONCE)).sum((1, 2))
        return total / self.queries.shape[1]

    def unrotated_queries(self) -> Tensor:
        return self.once("queries", lambda: self.rope.undo(self.queries, self.query_positions[:, None]))

    def unrotated_keys(self) -> Tensor:
        return self.once("keys", lambda: self.rope.undo(self.keys, self.positions))

    def output_norms(self, order: int) -> Tensor:
        """`[head, group, token]`: the 1- or 2-norm of each value after each query head's output projection."""
        values = self.values.float()
        if order == 2:
            gram = self.model.loaded(("output gram", self.number), self._output_gram)[self.heads]
            return ((values[:, None] @ gram) * values[:, None]).sum(-1).clamp_(min=0).sqrt_()
        weight = self.model.output_weight(self.number)[self.heads].float()
        norms = values.new_empty(*weight.shape[:2], self.n_tokens)
        for head, blocks in enumerate(weight):
            for start in range(0, self.n_tokens, 1024):
                tokens = slice(start, start + 1024)
                projected = product(values[None, head, tokens], blocks.flatten(0, 1)[None])
                norms[head, :, tokens] = projected[0].abs_().unflatten(1, blocks.shape[:2]).sum(-1).T
        return norms

    def copy(self) -> "Layer":
        """With keys, values, queries and hidden states of its own."""
        tensors = {name: getattr(self, name) for name in ("keys", "values", "queries", "hidden")}
        return replace(self, **{name: tensor.clone() for name, tensor in tensors.items() if tensor is not None})

    def span(self, start: int, stop: int) -> "Layer":
        """Tokens `start` to `stop` of a prefill, as if they were all."""
        stop = min(stop, self.n_tokens)
        tokens = slice(start, stop)
        positions, own = self.positions[:, tokens], self.has_own_queries
        return replace(
            self,
            keys=self.keys[:, tokens],
            values=self.values[:, tokens],
            positions=positions,
            next_position=self.next_position - self.n_tokens + stop,
            queries=self.queries[:, :, tokens] if own and self.queries is not None else self.queries,
            query_positions=positions if own else self.query_positions,
            hidden=None if self.hidden is None else self.hidden[tokens],
            n_question=max(0, stop - max(start, self.n_tokens - self.n_question)),
        )

    def subset(self, index: Tensor, next_position: int) -> "Layer":
        """Tokens `index[head, n]` of a prefill, ascending, as if they were all."""
        positions = take(self.positions, index)
        return replace(
            self,
            keys=take(self.keys, index),
            values=take(self.values, index),
            positions=positions,
            next_position=next_position,
            queries=None if self.queries is None else self.queries.take_along_dim(index[:, None, :, None], 2),
            query_positions=positions,
            hidden=None,
            n_question=max(0, self.n_question - (self.next_position - next_position)),
        )

    def _attention(self, rows: slice) -> Tensor:
        scores = logits(self.model.architecture, self.queries[:, :, rows], self.keys)
        if self.has_own_queries:  # then only the last keys can lie ahead
            height = scores.shape[2]
            scores[..., -height:] += torch.full((height, height), -torch.inf, device=scores.device).triu_(1)
            return self._softmax(scores)
        future = self.positions[:, None, None, :] > self.query_positions[:, None, rows, None]
        # A buffered query may be older than every surviving key; it then attends to nothing.
        return self._softmax(scores.masked_fill_(future, -1e30)).masked_fill_(future, 0)

    def _softmax(self, scores: Tensor) -> Tensor:
        if (sinks := self.sinks) is None:
            return scores.softmax(-1)
        return scores.softmax(-1) * torch.sigmoid(scores.logsumexp(-1) - sinks[..., None])[..., None]

    def _output_gram(self) -> Tensor:
        weight = self.model.output_weight(self.number).float()
        return weight.mT @ weight
