"""The tasks that share one prefill: from their prompts to sequences, and from finished sequences to outcomes."""

import time
from collections import Counter
from dataclasses import dataclass, field, replace

from kvexp.engine.decode import Sequence
from kvexp.engine.prefill import ContextTokens
from kvexp.models.model import Model
from kvexp.models.prompts import Prompt, Prompter
from kvexp.presses.decoding.base import Eviction
from kvexp.presses.press import Press
from kvexp.presses.scoring import Prefilled
from kvexp.results.store.records import Result
from kvexp.runner.footprint import ContextMap, Footprint
from kvexp.runner.plan import Cell
from kvexp.runner.provenance import made_with
from kvexp.runner.sharing import Place, compress_all
from kvexp.runner.tasks import Outcome, Task


@dataclass(frozen=True, eq=False)
class Request:
    task: Task
    cell: Cell
    prompt: Prompt

    def failure(self, reason: str) -> Outcome:
        row = self.task.row
        return Outcome(self.cell.key, row.key, None, f"{self.cell.label}, row {row.index} (task {row.task}), {reason}")


@dataclass(eq=False)
class _Waiting:
    """A request and the sequences that it needs: its answer and, for fidelity, a follower of the baseline's."""

    footprint: Footprint
    seconds: dict[str, float]
    start: int  # position of the question
    sequences: list[Sequence]


@dataclass(eq=False)
class Unit:
    requests: list[Request]  # those without an outcome yet
    long: bool
    alone: bool = False  # it ran out of memory beside others
    seconds: float = 0.0  # that `start` took
    _waiting: dict[Request, _Waiting] = field(default_factory=dict)
    _readers: dict[Sequence, list[Request]] = field(default_factory=dict)  # of the sequences still going
    _sharers: Counter[Sequence] = field(default_factory=Counter)
    _tokens: ContextMap = field(init=False)

    @property
    def n_tokens(self) -> int:
        return len(self.requests[0].prompt.context.tokens)

    @property
    def seconds_at_risk(self) -> float:
        """The work that a kill now would lose."""
        return self.seconds + sum(sum(sequence.seconds.values()) for sequence in self._readers)

    @property
    def is_running(self) -> bool:
        return bool(self._readers)

    def owns(self, sequence: Sequence) -> bool:
        return sequence in self._readers

    def start(self, model: Model, prompter: Prompter) -> tuple[list[list[Sequence]], list[Outcome]]:
        """Prefill and compress. Returns sequences, in bundles that enter a batch together, and any failures."""
        began, first = time.perf_counter(), self.requests[0].prompt
        self._tokens = ContextMap(first)
        prompt = ContextTokens(
            tokens=first.context.tokens,
            texts=self._tokens.texts,
            n_prefix=first.n_prefix,
            n_question=first.n_question,
            suffix=first.suffix,
            start=prompter.start,
            long=self.long,
            encode=prompter.encode,
        )
        cells = list(dict.fromkeys(request.cell for request in self.requests))
        baseline = replace(cells[0], press=Press())
        prefilled, places = compress_all(model, prompt, cells + [baseline] * any(c.settings.fidelity for c in cells))
        n_rows = Counter(request.cell for request in self.requests)
        made: dict[tuple, Sequence] = {}
        failures = []
        for request in self.requests:
            place = places[request.cell.key]
            whole = places[baseline.key] if request.cell.settings.fidelity else place
            if isinstance(place, str) or isinstance(whole, str):
                failures.append(request.failure(place if isinstance(place, str) else str(whole)))
                continue
            sequences = [_sequence(made, prefilled, request.cell, place, request.prompt)]
            if request.cell.settings.fidelity:
                leader = _sequence(made, prefilled, baseline, whole, request.prompt)
                sequences.append(_sequence(made, prefilled, request.cell, place, request.prompt, leader))
            seconds = {phase: value / n_rows[request.cell] for phase, value in place.seconds.items()}
            self._waiting[request] = _Waiting(place.footprint, seconds, place.shared.position, sequences)
        self.requests = list(self._waiting)
        self._readers = {sequence: [] for sequence in made.values()}
        for request, waiting in self._waiting.items():
            for sequence in waiting.sequences:
                self._readers[sequence].append(request)
                self._sharers[sequence] += 1
        bundles: dict[Sequence, list[Sequence]] = {}
        for sequence in made.values():
            bundles.setdefault(sequence.leader or sequence, []).append(sequence)
        self.seconds = time.perf_counter() - began
        return list(bundles.values()), failures

    def finish(self, sequence: Sequence, model: Model, prompter: Prompter) -> list[Outcome]:
        """The outcomes that waited only for this sequence."""
        readers = self._readers.pop(sequence)
        ready = [request for request in readers if not any(map(self.owns, self._waiting[request].sequences))]
        outcomes = [self._outcome(request, self._waiting.pop(request), model, prompter) for request in ready]
        self.requests = list(self._waiting)
        return outcomes

    def _outcome(self, request: Request, waiting: _Waiting, model: Model, prompter: Prompter) -> Outcome:
        if error := next((sequence.error for sequence in waiting.sequences if sequence.error), None):
            return request.failure(str(error))
        answer, *followers = waiting.sequences
        row, footprint, architecture = request.task.row, waiting.footprint, model.architecture
        if isinstance(answer.evictor, Eviction):
            cache = answer.shared.member(answer.member)
            layers = [cache.layers[number] for number in architecture.compressible]
            footprint = footprint.after(layers, answer.length, answer.position - waiting.start, answer.evictor.floors)
        seconds = waiting.seconds | {phase: value / self._sharers[answer] for phase, value in answer.seconds.items()}
        kl = top1 = None
        for follower in followers:
            kl, top1 = follower.divergence / len(follower.tokens), follower.agreements / len(follower.tokens)
            seconds["fidelity"] = sum(follower.seconds.values()) / self._sharers[follower]
        prediction = prompter.decode(answer.tokens)
        pair_bytes = 2 * architecture.head_dim * model.dtype.itemsize * footprint.pair_share
        result = Result(
            prediction=prediction,
            context_tokens=len(request.prompt.context.tokens),
            truncated_tokens=request.prompt.truncated,
            generated_tokens=len(answer.tokens),
            kept_per_head=footprint.counts.numpy(),
            achieved_ratio=footprint.achieved_ratio,
            cache_bytes=round(int(footprint.counts.sum()) * pair_bytes),
            floors=dict(footprint.floors),
            first_token_logprobs=answer.first_logprobs,
            seconds=seconds,
            usage=footprint.usage(self._tokens, row.answers),
            keep=footprint.packed() if request.cell.settings.save_masks else None,
            kl=kl,
            top1=top1,
            view=footprint.view(self._tokens) if request.task.view else None,
            made_with=made_with(model.device),
        )
        return Outcome(request.cell.key, row.key, result)


def _sequence(
    made: dict[tuple, Sequence],
    prefilled: Prefilled,
    cell: Cell,
    place: Place,
    prompt: Prompt,
    leader: Sequence | None = None,
) -> Sequence:
    """Requests that would generate the same tokens get the same sequence."""
    key = place.shared, place.member, prompt.question, prompt.max_new_tokens, cell.press.decoding and cell.key, leader
    if key not in made:
        evictor = cell.press.start_decoding(prefilled)
        made[key] = Sequence(place.shared, place.member, list(prompt.question), prompt.max_new_tokens, evictor, leader)
    return made[key]
