"""Decoding of a batch that sequences join and leave at any step."""

import math
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from kvexp.engine import forcing
from kvexp.engine.batch import Batch
from kvexp.engine.drafts import Drafter
from kvexp.engine.editor import CacheEditor, Fed
from kvexp.engine.sequence import Sequence
from kvexp.errors import GuardError, KvexpError
from kvexp.models.model import QKV, Model
from kvexp.models.seam import state_bytes


class Decoder:
    """After it has raised, neither it nor its sequences can go on."""

    def __init__(self, model: Model) -> None:
        self.model, self.batch = model, Batch(model)
        # A recurrent state cannot forget a wrong guess.
        self.drafter = None if model.architecture.recurrent else Drafter(model)
        self.live: list[Sequence] = []

    @property
    def nbytes(self) -> int:
        return self.batch.nbytes + sum(state_bytes(sequence.state) for sequence in self.live)

    @torch.no_grad()
    def admit(self, sequences: list[Sequence]) -> list[Sequence]:
        """Feed what is known of each, and return those that end at once. A follower comes with its leader."""
        ranks = {key: rank for rank, key in enumerate(dict.fromkeys(sequence.cache_key for sequence in sequences))}
        sequences = sorted(sequences, key=lambda s: (s.leader is not None, s.forced, ranks[s.cache_key]))
        self.live += sequences
        with self._timed(sequences, "question"):
            self.batch.add(sequences)
        measurer, ended = forcing.Measurer(self.model, sequences), []
        for are_led in (False, True):
            for bundle in forcing.bundles([s for s in sequences if (s.leader is not None) == are_led]):
                for sequence in bundle:
                    sequence.error = sequence.leader.error if sequence.leader else None
                with self._timed(bundle, "question"):
                    while fed := {s: chunk for s in bundle if not s.error and (chunk := forcing.next_chunk(s))}:
                        self._force(fed, measurer)
                    ended += self._retire(bundle)
        return ended

    @torch.no_grad()
    def step(self) -> list[Sequence]:
        """At least one more token for every live sequence. Returns those that end."""
        live = list(self.live)
        with self._timed(live, "decode"):
            for group in self.batch.groups:
                group.tidy()
            drafts = self.drafter.propose(live) if self.drafter else [[]] * len(live)
            fed = {sequence: sequence.tokens[-1:] + draft for sequence, draft in zip(live, drafts, strict=True)}
            hidden, qkvs, rows = self._feed(fed)
            choices = self._choose(self.model.logits(hidden), {sequence: row.start for sequence, row in rows.items()})
            for (sequence, row), draft in zip(list(rows.items()), drafts, strict=True):
                known = len(sequence.tokens)
                for index, guess in zip(row, [*draft, None], strict=True):
                    self._append(sequence, choices[index])
                    if choices[index] != guess or self._has_ended(sequence):
                        break
                rows[sequence] = row[: len(sequence.tokens) - known]
                if self.drafter:
                    self.drafter.learn(sequence, sequence.tokens[known:])
            self._accept(qkvs, rows)
            return self._retire(live)

    def _feed(self, fed: dict[Sequence, list[int]]) -> tuple[Tensor, dict[int, QKV], dict[Sequence, range]]:
        qkvs: dict[int, QKV] = {}
        hidden = self.batch.feed(fed, qkvs if any(sequence.evictor for sequence in fed) else None)
        bounds = pairwise(accumulate(map(len, fed.values()), initial=0))
        return hidden, qkvs, {sequence: range(*both) for sequence, both in zip(fed, bounds, strict=True)}

    def _force(self, fed: dict[Sequence, list[int]], measurer: forcing.Measurer) -> None:
        hidden, qkvs, rows = self._feed(fed)
        firsts = {}  # the row that predicts a sequence's first token
        for sequence, row in rows.items():
            lead = len(sequence.question) - 1 - sequence.n_fed
            if 0 <= lead < len(row):
                firsts[sequence] = row[lead]
            if sequence.forced and lead < len(row):
                measurer.measure(sequence, max(0, -lead), hidden[row[max(0, lead)] : row.stop])
                if not math.isfinite(sequence.nll):
                    sequence.error = self._not_finite()
        if firsts:
            logits = self.model.logits(hidden[torch.tensor(list(firsts.values())).to(hidden.device)])
            logprobs, tokens = (x.tolist() for x in logits.log_softmax(-1).topk(min(5, logits.shape[1])))
            choices = self._choose(logits, {sequence: row for row, sequence in enumerate(firsts)})
            for index, sequence in enumerate(firsts):
                sequence.first_logprobs = dict(zip(tokens[index], logprobs[index], strict=True))
                if not (sequence.tokens or sequence.forced):
                    self._append(sequence, choices[index])
        self._accept(qkvs, rows)

    def _choose(self, logits: Tensor, rows: dict[Sequence, int]) -> list[int]:
        """A token for each row of `logits`; -1 where they are not finite."""
        peaks, choices = logits.max(-1)
        for sampling in dict.fromkeys(sequence.sampling for sequence in rows if sequence.sampling):
            same = [sequence for sequence in rows if sequence.sampling == sampling]
            index = torch.tensor([rows[sequence] for sequence in same]).to(logits.device)
            choices[index] = sampling.draw(logits[index], [s.seed for s in same], [len(s.tokens) for s in same])
        return torch.where(peaks.isfinite(), choices, -1).tolist()

    def _append(self, sequence: Sequence, token: int) -> None:
        if token < 0:
            sequence.error = self._not_finite()
        else:
            sequence.tokens.append(token)

    def _not_finite(self) -> KvexpError:
        return GuardError(f"the logits are not finite in {self.model.dtype}; try a wider model.dtype")

    def _accept(self, qkvs: dict[int, QKV], rows: dict[Sequence, range]) -> None:
        self.batch.accept({sequence: len(row) for sequence, row in rows.items()})
        kinds: dict[Hashable, list[Sequence]] = defaultdict(list)
        for sequence in rows:
            if sequence.evictor is not None and not sequence.error:
                kinds[sequence.evictor.kind].append(sequence)
        for same in kinds.values():
            evictors = [sequence.evictor for sequence in same if sequence.evictor]
            try:
                evictors[0].after_pass(evictors, Fed(qkvs, [rows[sequence] for sequence in same]), self._editor(same))
            except KvexpError as error:
                for sequence in same:
                    sequence.error = error.with_traceback(None)

    def _editor(self, sequences: list[Sequence]) -> CacheEditor:
        return CacheEditor(next(group for group in self.batch.groups if group.layer.kind == "full"), sequences)

    def _has_ended(self, sequence: Sequence) -> bool:
        if sequence.error or sequence.forced:
            return True
        return sequence.tokens[-1] in self.model.end_tokens or len(sequence.tokens) >= sequence.max_new_tokens

    def _retire(self, sequences: list[Sequence]) -> list[Sequence]:
        ended = [sequence for sequence in sequences if self._has_ended(sequence)]
        if evicted := [sequence for sequence in ended if sequence.evictor and not sequence.error]:
            for _, caches in self._editor(evicted).split([True] * len(evicted)):
                caches.record()
        self.batch.remove(ended)
        gone = set(ended)
        self.live[:] = [sequence for sequence in self.live if sequence not in gone]
        return ended

    @contextmanager
    def _timed(self, sequences: list[Sequence], phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.model.synchronize()
        for sequence in sequences:
            sequence.seconds[phase] += (time.perf_counter() - began) / len(sequences)
