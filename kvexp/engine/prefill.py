"""The one pass over a context that every cell shares."""

import zlib
from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from kvexp.engine.cache import Cache, Pairs
from kvexp.engine.feed import feed
from kvexp.engine.layer import Layer
from kvexp.models.model import QKV, Model


@dataclass(frozen=True, kw_only=True)
class ContextTokens:
    """The tokens to compress, and what a replay needs to continue the conversation."""

    tokens: tuple[int, ...]
    texts: tuple[str, ...] = field(compare=False)  # what each token covers; a piece of a character covers all of it
    n_prefix: int = 0  # the chat template's, at the start
    n_question: int = 0  # the question's, at the end, when compression is query-aware
    suffix: str = "\n"  # the template's text between the user's turn and the answer
    start: str = ""  # the token that the tokenizer puts before any text, if it does
    encode: Callable[[str], list[int]] = field(compare=False)

    @cached_property
    def fingerprint(self) -> int:
        return zlib.crc32(array("q", self.tokens))

    def n_question_before(self, stop: int) -> int:
        return max(0, stop - len(self.tokens) + self.n_question)


@dataclass(frozen=True, eq=False)
class Context:
    model: Model
    prompt: ContextTokens
    cache: Cache
    layers: tuple[Layer, ...]  # the compressible ones
    memo: dict = field(default_factory=dict)

    @property
    def n_tokens(self) -> int:
        return len(self.prompt.tokens)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of scores and masks: compressible layers, KV heads, tokens."""
        return len(self.layers), self.model.architecture.heads, self.n_tokens

    def once[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Share a result among the cells of this context."""
        if key not in self.memo:
            self.memo[key] = compute()
        return self.memo[key]

    def stack(self, per_layer: list[Tensor]) -> Tensor:
        """Layers may lie on several devices."""
        return torch.stack([tensor.to(self.model.device) for tensor in per_layer])


def prefill(
    model: Model,
    prompt: ContextTokens,
    visit: Callable[[Layer], None],
    keep_queries: bool = False,
    keep_hidden: bool = False,
    *,
    earlier: Cache | None = None,
    stop: int | None = None,
) -> Context:
    """`visit` sees each compressible layer while its queries and hidden states exist.

    For a chunk, the tokens after `earlier` and before `stop` are read, and layers and cache hold those alone.
    """
    start, stop = 0 if earlier is None else earlier.position, stop or len(prompt.tokens)
    layers: list[Layer] = []

    def read(qkv: QKV, pairs: Pairs) -> None:
        layer = Layer(
            model=model,
            rope=model.rotation(qkv.number),
            number=qkv.number,
            keys=pairs.keys,
            values=pairs.values,
            positions=pairs.positions,
            next_position=stop,
            queries=qkv.queries[0],
            query_positions=pairs.positions,
            hidden=qkv.hidden[0],
            n_question=min(stop - start, prompt.n_question_before(stop)),
            fingerprint=prompt.fingerprint,
        )
        visit(layer)
        queries, hidden = layer.queries if keep_queries else None, layer.hidden if keep_hidden else None
        layers.append(replace(layer, queries=queries, hidden=hidden))

    cache = feed(model, earlier, prompt.tokens[start:stop], read)
    return Context(model, prompt, cache, tuple(layers))
