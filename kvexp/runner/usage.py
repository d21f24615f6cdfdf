"""Where a budget went, in the forms that results record."""

import re

import numpy as np
import torch
from torch import Tensor

from kvexp.library.footprint import Footprint
from kvexp.library.view import pieces
from kvexp.models.prompts import Prompt
from kvexp.presses.token_kinds import token_kinds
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

    def usage(self, footprint: Footprint, answers: tuple[str, ...]) -> Usage:
        overall = footprint.share.mean(0).nan_to_num(1.0).double()  # a model may have no compressible layer
        by_class = torch.zeros(len(footprint.keep), len(TOKEN_CLASSES)).index_add_(1, self.classes, footprint.share)
        answer = self.answer_mask(answers)
        return Usage(
            class_tokens=self.classes.bincount(minlength=len(TOKEN_CLASSES)).numpy(),
            class_kept=by_class.numpy(),
            position_tokens=self.bins.bincount(minlength=POSITION_BINS).numpy(),
            position_kept=self.bins.bincount(overall, POSITION_BINS).numpy(),
            answer_tokens=int(answer.sum()),
            answer_kept=float(overall[answer].sum()),
        )

    def view(self, footprint: Footprint) -> TokenView:
        demoted = () if footprint.demoted is None else tuple(footprint.demoted.nonzero()[:, 0].tolist())
        return TokenView(texts=tuple(pieces(self.encoded)), heads=footprint.keep.sum((0, 1)).numpy(), demoted=demoted)
