"""KVzip: a pair is worth the most attention it gets while the model repeats the context."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kvexp.engine.attention import Tile
from kvexp.engine.layer import Layer
from kvexp.engine.prefill import Context, ContextTokens
from kvexp.engine.replay import attend_with_focus, replay
from kvexp.models.model import QKV
from kvexp.presses.component import Natural, Positive
from kvexp.presses.scorers.base import ContextScorer, Protected

# The method's prompts, word for word: any other would give other scores.
FIRST_PROMPT = "\n\nRepeat the previous context exactly."
LATER_PROMPT = "\n\nRepeat the part of the previous context exactly, starting with"
OVERLAP = 8  # tokens of the chunk before that a later prompt quotes


def chunk_replays(prompt: ContextTokens, chunk_size: int) -> Iterator[tuple[range, list[int]]]:
    """Each chunk's positions, and the tokens that ask for it and repeat it."""
    tokens, suffix = prompt.tokens, prompt.encode(prompt.suffix)
    for start in range(prompt.n_prefix, len(tokens), chunk_size):
        chunk = range(start, min(start + chunk_size, len(tokens)))
        if start == prompt.n_prefix:
            request = prompt.encode(FIRST_PROMPT)
        else:
            request = [*prompt.encode(LATER_PROMPT), *tokens[start - min(OVERLAP, chunk_size) : start]]
        yield chunk, [*request, *suffix, *tokens[chunk.start : chunk.stop]]


class Peaks:
    """The largest weight that any query gives each token of a chunk.

    An emphasis `[query]` multiplies each query's weights first; None leaves them as they are.
    """

    def __init__(self, qkv: QKV, chunk: range, emphases: Sequence[Tensor | None]) -> None:
        self.emphases = emphases
        # [emphasis, head, group, chunk token]
        self.values = torch.zeros(len(emphases), *qkv.queries.shape[1:3], len(chunk), device=qkv.keys.device)

    def visit(self, tile: Tile, factor: Tensor) -> None:
        for number, (emphasis, peak) in enumerate(zip(self.emphases, self.values[:, tile.heads], strict=True)):
            scale = (factor if emphasis is None else factor * emphasis[tile.rows])[..., None]
            weights = tile.weights.mul_(scale) if number == len(self.emphases) - 1 else tile.weights * scale
            torch.maximum(peak, weights.amax(2), out=peak)


class QuerySample:
    """The queries of a whole replay, pooled over each head's group: all of them, or `limit` at even steps."""

    def __init__(self, context: Context, chunk_size: int, limit: int) -> None:
        n_fed = sum(len(tokens) for _, tokens in chunk_replays(context.prompt, chunk_size))
        self._total = max(1, n_fed * context.model.architecture.group)
        self._limit = min(limit, self._total)
        self._found: dict[int, list[Tensor]] = {layer.number: [layer.keys[:, :0]] for layer in context.layers}
        self._seen = dict.fromkeys(self._found, 0)

    def add(self, qkv: QKV) -> None:
        queries, start = qkv.queries[0].flatten(1, 2), self._seen[qkv.number]
        due = torch.arange(start, start + queries.shape[1] + 1, device=queries.device) * self._limit // self._total
        self._found[qkv.number].append(queries[:, due.diff() > 0])
        self._seen[qkv.number] += queries.shape[1]

    def queries(self) -> list[Tensor]:
        return [torch.cat(self._found.pop(number), 1) for number in list(self._found)]


class QueryReader(ContextScorer):
    """Works from the queries of KVzip's replay, and shares that with KVzip."""

    chunk_size: Positive = 2048
    max_queries: Positive = 50000

    @property
    def key(self) -> tuple:
        return QueryReader, self.chunk_size, self.max_queries

    def queries(self, context: Context, peers: Sequence[ContextScorer] = ()) -> list[Tensor]:
        """For each compressible layer, `[head, query, channel]`."""
        if self.key not in context.memo:
            zips = (peer for peer in peers if type(peer) is KVzip and peer.chunk_size == self.chunk_size)
            next(zips, KVzip(chunk_size=self.chunk_size)).score_context(context, [*peers, self])
        return context.memo[self.key]


class KVzip(ContextScorer):
    """https://arxiv.org/abs/2505.23416. The + form also weighs in what a pair adds to the residual stream."""

    n_sink: Natural = 4
    chunk_size: Positive = 2048
    kvzip_plus_normalization: bool = False

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        return Protected(sinks=self.n_sink)

    def score_context(self, context: Context, peers: Sequence[ContextScorer]) -> Tensor:
        forms = [self.model_copy(update={"kvzip_plus_normalization": plus}) for plus in (False, True)]
        forms = [form for form in forms if form == self or form in peers]
        readers = [peer for peer in peers if isinstance(peer, QueryReader) and peer.chunk_size == self.chunk_size]
        samples = {
            r.key: QuerySample(context, r.chunk_size, r.max_queries) for r in readers if r.key not in context.memo
        }
        if samples or self not in context.memo:
            context.memo.update(zip(forms, self._replay(context, forms, list(samples.values())), strict=True))
            context.memo.update({key: sample.queries() for key, sample in samples.items()})
        return context.memo[self]

    def _replay(self, context: Context, forms: Sequence["KVzip"], samples: Sequence[QuerySample]) -> Tensor:
        plus = [form.kvzip_plus_normalization for form in forms]
        scores = torch.zeros(len(forms), *context.shape, device=context.model.device)
        for chunk, tokens in chunk_replays(context.prompt, self.chunk_size):

            def read(layer: Layer, qkv: QKV, chunk: range = chunk) -> Tensor:
                emphases = [1 / qkv.hidden[0].float().norm(dim=-1) if wanted else None for wanted in plus]
                for sample in samples:
                    sample.add(qkv)
                peaks = Peaks(qkv, chunk, emphases)
                output = attend_with_focus(layer, qkv, chunk, self.n_sink, peaks.visit)
                if plus[-1]:
                    peaks.values[-1] *= layer.span(chunk.start, chunk.stop).output_norms(2)
                scores[:, context.layers.index(layer), :, chunk.start : chunk.stop] = peaks.values.amax(2)
                return output

            replay(context, tokens, read)
        return scores
