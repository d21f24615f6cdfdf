"""Feeding tokens that are known beforehand: questions, partial answers, and answers that are only measured."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor

from kvexp.engine.pages import PAGE_LENGTHS
from kvexp.engine.sequence import Sequence
from kvexp.models.model import Model

CHUNK = 256  # a sequence's tokens in one pass, so that memory is linear in a question
PASS_TOKENS = 2048
PASS_BLOCKS = 2**15  # tokens times the pages that each reads
LOGIT_ROWS = 256


def script(sequence: Sequence) -> list[int]:
    """The last token of an answer is fed by the next step, if there is one."""
    return sequence.question + sequence.tokens[:-1]


def next_chunk(sequence: Sequence) -> list[int]:
    """Its bounds do not depend on the batch, and an evictor gets to act where it would have while decoding."""
    start, count = sequence.n_fed, CHUNK
    if sequence.evictor is not None:
        count = min(count, len(sequence.question) - start if start < len(sequence.question) else sequence.evictor.room)
    return script(sequence)[start : start + count]


def bundles(sequences: list[Sequence]) -> Iterator[list[Sequence]]:
    """Those to feed together. A pass computes for the most readers that a cache has in it, so it splits few caches."""
    bundle: list[Sequence] = []
    for _, grouped in groupby(sequences, lambda sequence: sequence.cache_key):
        same = list(grouped)
        if bundle and not _fits(bundle + same):
            yield bundle
            bundle = []
        is_split = False
        for sequence in same:
            if bundle and not _fits([*bundle, sequence]):
                yield bundle
                bundle, is_split = [], True
            bundle.append(sequence)
        if is_split:
            yield bundle
            bundle = []
    if bundle:
        yield bundle


def _fits(sequences: list[Sequence]) -> bool:
    lengths = [len(sequence.question) + len(sequence.tokens) for sequence in sequences]
    n_pages = max(sequence.start + n for sequence, n in zip(sequences, lengths, strict=True)) / int(PAGE_LENGTHS[-1])
    n_tokens = len(sequences) * min(CHUNK, max(lengths))
    return n_tokens <= PASS_TOKENS and n_tokens * n_pages <= PASS_BLOCKS


class Measurer:
    """Holds forced answers against the model's predictions, and against their leaders'."""

    def __init__(self, model: Model, sequences: list[Sequence]) -> None:
        self.model = model
        self.leaders = {sequence.leader for sequence in sequences}
        self.states: dict[Sequence, list[Tensor]] = defaultdict(list)  # far smaller than the leaders' logits

    def measure(self, sequence: Sequence, first: int, hidden: Tensor) -> None:
        """`hidden[token]` predicts the answer from its token `first` on. A leader has been measured already."""
        if sequence in self.leaders:
            self.states[sequence].append(hidden.clone())
        for start, some in zip(range(first, first + len(hidden), LOGIT_ROWS), hidden.split(LOGIT_ROWS), strict=True):
            span = slice(start, start + len(some))
            own = self.model.logits(some).log_softmax(-1)
            tokens = torch.tensor(sequence.tokens[span], device=own.device)
            sequence.nll -= float(own.gather(1, tokens[:, None]).sum())
            if sequence.leader is not None:
                states = self.states[sequence.leader]
                states[:] = states if len(states) == 1 else [torch.cat(states)]
                led = self.model.logits(states[0][span]).log_softmax(-1)
                sequence.divergence += float((led.exp() * (led - own)).sum(-1).clamp(min=0).sum())
                sequence.agreements += int((own.argmax(-1) == led.argmax(-1)).sum())
