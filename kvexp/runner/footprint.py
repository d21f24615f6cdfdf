"""What a cell kept of one context, in the forms that results record."""

import base64
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kvexp.engine.cache import Pairs
from kvexp.models.prompts import Prompt
from kvexp.presses.structure import token_kinds
from kvexp.results.store.records import POSITION_BINS, TOKEN_CLASSES, TokenView, Usage


class ContextMap:
    """The class, position bin and text of each token of a context."""

    def __init__(self, prompt: Prompt) -> None:
        self.encoded, self.n_prefix = prompt.context, prompt.n_prefix
        self.texts = prompt.context.texts()
        n_tokens = len(self.texts)
        kinds = ["template"] * prompt.n_prefix + token_kinds(self.texts)[prompt.n_prefix :]
        self.classes = torch.tensor([TOKEN_CLASSES.index(kind) for kind in kinds])
        self.bins = torch.arange(n_tokens) * POSITION_BINS // n_tokens
        self._starts, self._ends = np.array(prompt.context.spans).T
        self._answer_masks: dict[tuple[str, ...], Tensor] = {}
        self._own_text = slice(prompt.n_prefix, n_tokens - prompt.n_question)

    def answer_mask(self, answers: tuple[str, ...]) -> Tensor:
        """Tokens that overlap an occurrence of an answer. Like the metrics, it ignores case."""
        if answers not in self._answer_masks:
            inside = np.zeros(len(self.texts), dtype=bool)
            for answer in filter(None, map(str.strip, answers)):
                # Not inside a longer Latin word or number; scripts without spaces have no such bounds.
                for found in re.finditer(rf"(?<![a-z0-9]){re.escape(answer)}(?![a-z0-9])", self.encoded.text, re.I):
                    first, stop = (
                        self._ends.searchsorted(found.start(), "right"),
                        self._starts.searchsorted(found.end()),
                    )
                    inside[max(first, self._own_text.start) : min(stop, self._own_text.stop)] = True
            self._answer_masks[answers] = torch.from_numpy(inside)
        return self._answer_masks[answers]

    @cached_property
    def pieces(self) -> tuple[str, ...]:
        """The texts without overlap: a character goes to the first of its byte pieces."""
        starts = np.maximum(self._starts, np.concatenate([[0], self._ends[:-1]]))
        return tuple(self.encoded.text[start:end] for start, end in zip(starts, self._ends, strict=True))


@dataclass(frozen=True, eq=False)
class Footprint:
    """On the CPU, and with no hold on the cache."""

    keep: Tensor  # [layer, head, context token]
    counts: Tensor  # [layer, head], with pairs that are not the context's
    n_seen: int  # tokens that an uncompressed cache would hold
    floors: Counter[str]
    demoted: Tensor | None
    pair_share: float = 1.0  # of each pair's channels

    @property
    def achieved_ratio(self) -> float:
        possible = self.counts.numel() * self.n_seen
        return 1 - int(self.counts.sum()) * self.pair_share / possible if possible else 0.0

    def after(self, layers: list[Pairs], n_tail: int, n_fed: int, floors: Counter[str]) -> "Footprint":
        """At the end of an answer: of `n_fed` more tokens, `n_tail` have come since eviction left `layers`."""
        keep, counts = torch.zeros_like(self.keep), torch.zeros_like(self.counts)
        for row, pairs in enumerate(layers):
            mask, origins = pairs.keep.cpu(), pairs.origins.cpu()
            heads, slots = (mask & (origins < keep.shape[2])).nonzero().T
            keep[row, heads, origins[heads, slots]] = True
            counts[row] = mask.sum(1) + n_tail
        return replace(self, keep=keep, counts=counts, n_seen=self.n_seen + n_fed, floors=self.floors + floors)

    @cached_property
    def _share(self) -> Tensor:
        """`[layer, token]`: the share of heads that keep it."""
        return self.keep.sum(1, dtype=torch.float32) / self.keep.shape[1]

    def usage(self, tokens: ContextMap, answers: tuple[str, ...]) -> Usage:
        overall = self._share.mean(0).nan_to_num(1.0).double()  # a model may have no compressible layer
        by_class = torch.zeros(len(self.keep), len(TOKEN_CLASSES)).index_add_(1, tokens.classes, self._share)
        answer = tokens.answer_mask(answers)
        return Usage(
            class_tokens=tokens.classes.bincount(minlength=len(TOKEN_CLASSES)).numpy(),
            class_kept=by_class.numpy(),
            position_tokens=tokens.bins.bincount(minlength=POSITION_BINS).numpy(),
            position_kept=tokens.bins.bincount(overall, POSITION_BINS).numpy(),
            answer_tokens=int(answer.sum()),
            answer_kept=float(overall[answer].sum()),
        )

    def packed(self) -> str:
        return base64.b64encode(np.packbits(self.keep.numpy()).tobytes()).decode()

    def view(self, tokens: ContextMap) -> TokenView:
        demoted = () if self.demoted is None else tuple(self.demoted.nonzero()[:, 0].tolist())
        return TokenView(texts=tokens.pieces, heads=self.keep.sum((0, 1)).numpy(), demoted=demoted)
