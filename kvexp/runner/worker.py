"""Puts a grid's tasks to the library's scheduler, and words what comes back as the store records it."""

import base64
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from kvexp.config import Settings
from kvexp.data.rows import Row
from kvexp.engine.check import load_checked
from kvexp.library.compression import CompressedCache
from kvexp.library.generation import Completion, Failure, GenerationRequest
from kvexp.library.policy import Policy
from kvexp.library.scheduler import Scheduler
from kvexp.models.model import Model
from kvexp.models.prompts import Prompter
from kvexp.models.source import Source, local_accelerator
from kvexp.results.store.records import Result
from kvexp.runner.cells import Cell
from kvexp.runner.provenance import made_with
from kvexp.runner.tasks import Job, Outcome, Task
from kvexp.runner.usage import ContextMap

PROGRESS_SECONDS = 20.0  # between reports of the answers so far


class LocalExecutor:
    def accelerator(self) -> str:
        return local_accelerator()

    def run(self, source: Source, cells: Sequence[Cell], jobs: Iterator[Job]) -> Iterator[list[Outcome]]:
        return Worker(load_checked(source), source.prompter, cells).run(jobs)

    def close(self) -> None:
        pass


class _Turn(NamedTuple):
    """Under `history=model`, a task's earlier turns are asked first. Tasks that ask the same share the answer."""

    task: Task
    replies: dict[int, str]  # the model's own, by turn
    is_last: bool
    maps: dict[tuple, ContextMap]  # of its job's contexts


class Worker:
    def __init__(self, model: Model, prompter: Prompter, cells: Sequence[Cell], memory_share: float = 1.0) -> None:
        self.cells = {cell.key: cell for cell in cells}
        sizes = [cell.settings.batch_size for cell in cells if cell.settings.batch_size]
        self.scheduler = Scheduler(model, prompter, min(sizes, default=None), memory_share)
        self._turns: dict[GenerationRequest, _Turn] = {}
        self._reported: WeakKeyDictionary[GenerationRequest, int] = WeakKeyDictionary()  # tokens

    def run(self, jobs: Iterator[Job]) -> Iterator[list[Outcome]]:
        """A job is drawn only when the one before it has been prefilled."""
        reported_at = time.monotonic()
        while True:
            if not self.scheduler.has_waiting and (job := next(jobs, None)):
                maps: dict[tuple, ContextMap] = {}
                self.scheduler.add([self._request(task, dict(enumerate(task.replies)), {}, maps) for task in job])
            if self.scheduler.is_idle:
                return
            outcomes = self._step()
            if time.monotonic() - reported_at >= PROGRESS_SECONDS:
                outcomes, reported_at = outcomes + list(self._progress()), time.monotonic()
            if outcomes:
                yield outcomes

    def _request(
        self,
        task: Task,
        replies: dict[int, str],
        caches: Mapping[Policy, CompressedCache],
        maps: dict[tuple, ContextMap],
    ) -> GenerationRequest:
        cell = self.cells[task.cell_key]
        prefix = "" if replies and self.scheduler.prompter.thinks(cell.style) else task.row.answer_prefix
        settings, row = cell.settings, _next_turn(task.row, cell.settings, replies, prefix)
        is_last = len(row.history) == len(task.row.history)
        request = GenerationRequest(
            row=row,
            style=cell.style,
            policy=cell.policy,
            sampling=settings.sampling,
            seed=settings.seed,
            sample=task.sample,
            fidelity=settings.fidelity and is_last,
            partial=task.partial if is_last else (),
            caches=caches,
            keeps_caches=not is_last,
        )
        self._turns[request] = _Turn(task, replies, is_last, maps)
        return request

    def _step(self) -> list[Outcome]:
        outcomes, following = [], []
        for output in self.scheduler.step():
            task, replies, is_last, maps = self._turns.pop(output.request)
            row = task.row
            if isinstance(output, Failure):
                error = f"{self.cells[task.cell_key].label}, row {row.index} (task {row.task}), {output.reason}"
                outcomes.append(Outcome(task.cell_key, row.key, None, error, task.sample))
            elif is_last:
                outcomes.append(Outcome(task.cell_key, row.key, self._result(task, output, maps), sample=task.sample))
            else:
                replies = replies | {len(output.request.row.history): str(output.answer)}
                following.append(self._request(task, replies, output.caches, maps))
        self.scheduler.add(following)
        return outcomes

    def _progress(self) -> Iterator[Outcome]:
        for request, tokens in self.scheduler.partials().items():
            task, _, is_last, _ = self._turns[request]
            if is_last and len(tokens) > self._reported.get(request, len(task.partial)):
                self._reported[request] = len(tokens)
                yield Outcome(task.cell_key, task.row.key, None, sample=task.sample, partial=tokens)

    def _result(self, task: Task, completion: Completion, maps: dict[tuple, ContextMap]) -> Result:
        prompt, answer, footprint = completion.prompt, completion.answer, completion.footprint
        key = prompt.context.tokens, prompt.n_prefix, prompt.n_question
        context = maps[key] = maps.get(key) or ContextMap(prompt)
        saves_mask = self.cells[task.cell_key].settings.save_masks
        return Result(
            prediction="" if task.row.is_fed else str(answer),
            reasoning=answer.reasoning,
            cut_off=answer.cut_off,
            nll=completion.nll,
            context_tokens=len(prompt.context.tokens),
            truncated_tokens=prompt.truncated,
            generated_tokens=len(answer.token_ids),
            kept_per_head=footprint.counts.numpy(),
            achieved_ratio=footprint.achieved_ratio,
            cache_bytes=footprint.nbytes,
            peak_cache_bytes=answer.peak_cache_bytes,
            full_cache_bytes=footprint.full_bytes,
            covered_bytes=footprint.covered_bytes,
            floors=dict(footprint.floors),
            first_token_logprobs=answer.first_token_logprobs,
            seconds=completion.seconds,
            usage=context.usage(footprint, task.row.answers),
            keep=base64.b64encode(np.packbits(footprint.keep.numpy()).tobytes()).decode() if saves_mask else None,
            kl=completion.kl,
            top1=completion.top1,
            view=context.view(footprint) if task.view else None,
            made_with=made_with(footprint.model.device),
        )


def _next_turn(row: Row, settings: Settings, replies: Mapping[int, str], prefix: str) -> Row:
    """The row with its history filled in, or else the first earlier turn that the model has yet to answer."""
    history: list[tuple[str, str]] = []
    for turn, (question, reference) in enumerate(row.history):
        if reference and settings.history == "reference":
            history.append((question, reference))
        elif turn in replies:
            history.append((question, prefix + replies[turn]))
        else:
            return replace(row, question=question, history=tuple(history), turn=turn, metric="none")  # never fed
    return row if tuple(history) == row.history else replace(row, history=tuple(history))
