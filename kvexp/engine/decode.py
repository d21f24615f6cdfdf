"""Greedy decoding of a batch that sequences join and leave at any step."""

import math
import time
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from kvexp.engine.batch import Batch, Seat
from kvexp.engine.editor import CacheEditor
from kvexp.errors import GuardError, KvexpError
from kvexp.models.model import QKV, Model

QUESTION_TOKENS = 2048  # in one pass


class Evictor(Protocol):
    """Compresses one sequence's cache while it decodes."""

    def after_pass(self, qkvs: list[QKV], end: int, cache: CacheEditor) -> None:
        """`qkvs` are this sequence's alone, and `end` is its next position."""


@dataclass(eq=False)
class Sequence(Seat):
    question: list[int]
    max_new_tokens: int
    evictor: Evictor | None = None
    # A follower is fed its leader's tokens, and measures how far its own predictions are from the leader's.
    leader: "Sequence | None" = None

    tokens: list[int] = field(default_factory=list, init=False)
    first_logprobs: dict[int, float] = field(default_factory=dict, init=False)
    divergence: float = field(default=0.0, init=False)  # summed over tokens
    agreements: int = field(default=0, init=False)
    seconds: dict[str, float] = field(default_factory=lambda: {"question": 0.0, "decode": 0.0}, init=False)
    error: KvexpError | None = field(default=None, init=False)


class Decoder:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.batch = Batch(model)
        self.live: list[Sequence] = self.batch.seats  # type: ignore[assignment]

    def admit(self, sequences: list[Sequence]) -> list[Sequence]:
        """Feed the questions, and return the sequences that end at once. A follower comes with its leader."""
        logits, start = [], len(self.live)
        step = max(1, QUESTION_TOKENS // max(len(sequence.question) for sequence in sequences))
        for first in range(0, len(sequences), step):
            some = sequences[first : first + step]
            self.live += some
            logits.append(self._feed([sequence.question for sequence in some], "question"))
        joined = torch.cat(logits)
        best = joined.log_softmax(-1).topk(min(5, joined.shape[1]))
        for sequence, tokens, logprobs in zip(sequences, best.indices.tolist(), best.values.tolist(), strict=True):
            sequence.first_logprobs = dict(zip(tokens, logprobs, strict=True))
        return self._advance(start, joined)

    def step(self) -> list[Sequence]:
        """One more token for every live sequence. Returns those that end."""
        return self._advance(0, self._feed([sequence.tokens[-1:] for sequence in self.live], "decode"))

    def _feed(self, tokens: list[list[int]], phase: str) -> Tensor:
        began, start = time.perf_counter(), len(self.live) - len(tokens)
        qkvs: list[QKV] | None = [] if any(sequence.evictor for sequence in self.live[start:]) else None
        logits = self.batch.feed(tokens, qkvs)
        for row, sequence in enumerate(self.live[start:]):
            if sequence.evictor is not None and qkvs is not None:
                self._evict(start + row, sequence.evictor, [_one(qkv, row, len(tokens[row])) for qkv in qkvs])
        self.model.synchronize()
        share = (time.perf_counter() - began) / len(tokens)
        for sequence in self.live[start:]:
            sequence.seconds[phase] += share
        return logits

    def _evict(self, slot: int, evictor: Evictor, qkvs: list[QKV]) -> None:
        sequence = self.live[slot]
        try:
            evictor.after_pass(qkvs, sequence.position, CacheEditor(self.batch, slot))
        except KvexpError as error:
            sequence.error = error

    def _advance(self, start: int, logits: Tensor) -> list[Sequence]:
        sequences = self.live[start:]
        peaks, choices = (x.tolist() for x in logits.max(-1))
        rows = {sequence: row for row, sequence in enumerate(sequences)}
        following = [(row, rows[sequence.leader]) for sequence, row in rows.items() if sequence.leader is not None]
        if following:
            own, led = (logits[list(side)].log_softmax(-1) for side in zip(*following, strict=True))
            divergences = (led.exp() * (led - own)).sum(-1).clamp(min=0).tolist()
            for (row, leader), divergence in zip(following, divergences, strict=True):
                sequences[row].divergence += divergence
                sequences[row].agreements += choices[row] == choices[leader]
                choices[row] = choices[leader]
        for row, sequence in enumerate(sequences):
            sequence.tokens.append(choices[row])
            if not math.isfinite(peaks[row]):
                sequence.error = GuardError(f"the logits are not finite in {self.model.dtype}; try a wider model.dtype")
        ended = []
        for slot in reversed(range(start, len(self.live))):
            sequence = self.live[slot]
            if sequence.leader is not None:
                sequence.error = sequence.error or sequence.leader.error
            if sequence.error is not None:
                self.batch.tails.clear(slot)
            elif sequence.tokens[-1] not in self.model.end_tokens and len(sequence.tokens) < sequence.max_new_tokens:
                continue
            ended.append(sequence)
            self.batch.remove(slot)
        return ended


def _one(qkv: QKV, row: int, n_tokens: int) -> QKV:
    one = slice(row, row + 1)
    queries, keys, values, hidden = (x[one, ..., :n_tokens, :] for x in qkv[1:])
    return QKV(qkv.number, queries, keys, values, hidden)
