"""What a grid has left to do, and what that will take. Loads no weights and writes nothing."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import islice

import torch

from kvexp.config import ModelSettings, Settings
from kvexp.presses.scorers.base import ContextScorer
from kvexp.results.analysis.naming import run_names
from kvexp.results.store.records import SHARED_PHASES
from kvexp.results.store.runs import row_set_of, run_id
from kvexp.results.store.store import Store
from kvexp.runner.grid import arranged
from kvexp.runner.pending import Pending

# Of a larger grid, evenly spaced contexts are tokenised, and stand for the rest.
MOST_CONTEXTS, FEWEST_CONTEXTS, MOST_CHARACTERS = 200, 8, 8_000_000
TIMED_RUNS, TIMED_ROWS = 20, 200  # the latest runs of a model, and the rows of each, that time is judged by


@dataclass(frozen=True, kw_only=True)
class PlannedRun:
    id: str
    name: str
    rows: int  # times samples
    stored: int
    to_score: int  # they have an answer already


@dataclass(frozen=True, kw_only=True)
class PlannedModel:
    settings: ModelSettings
    answers: int
    prefills: int
    replays: int  # prefills that a scorer then reads a second time
    context_tokens: int  # over the prefills
    new_tokens: int  # at most
    is_sampled: bool  # the four above are scaled up from some of the contexts
    weight_bytes: int
    cache_bytes: int  # of the longest prompt and its answer, uncompressed
    seconds: float | None  # None without timings of this model on this kind of device


def estimate(grid: Sequence[Settings]) -> tuple[list[PlannedRun], list[PlannedModel]]:
    """The runs, and the models that have answers to compute."""
    folder = grid[0].output_dir
    with arranged(grid) as (_, models, runs), Store(folder) if Store.exists(folder) else nullcontext() as store:
        pendings = [Pending(model, store) for model in models]
        owners = {selection: pending for pending in pendings for selection in pending.model.selections}
        row_sets = {selection: row_set_of(selection.records)[0] for selection in owners}
        planned = {}
        for (cell, selection), (name, *_) in zip(runs, run_names([cell.record() for cell, _ in runs]), strict=True):
            run = run_id(cell.key, row_sets[selection])
            planned[run] = PlannedRun(
                id=run,
                name=name,
                rows=len(selection.records),
                stored=owners[selection].finished[selection][cell.key],
                to_score=int(owners[selection].unscored[selection][cell.key].sum()),
            )
        return list(planned.values()), [_plan_model(pending, store) for pending in pendings if pending.n_tasks]


def _plan_model(pending: Pending, store: Store | None) -> PlannedModel:
    source, sizes = pending.model.source, pending.characters
    contexts, longest = list(sizes), max(sizes, key=sizes.__getitem__)
    n_read = min(len(contexts), MOST_CONTEXTS, max(FEWEST_CONTEXTS, MOST_CHARACTERS // max(sizes[longest], 1)))
    read = [contexts[(2 * number + 1) * len(contexts) // (2 * n_read)] for number in range(n_read)]
    counts = sum((_count(pending, context) for context in read), Counter[str]())
    work = {name: round(count * len(contexts) / n_read) for name, count in counts.items()}
    itemsize = getattr(torch, source.settings.dtype).itemsize
    length = max(source.prompter.build(row, cell.style).length for cell, row, *_ in pending.tasks_of(longest))
    return PlannedModel(
        settings=source.settings,
        answers=pending.n_tasks,
        prefills=work["prefills"],
        replays=work.get("replays", 0),
        context_tokens=work["prefill"],
        new_tokens=work.get("new", 0),
        is_sampled=n_read < len(contexts),
        weight_bytes=source.weight_bytes,
        cache_bytes=source.architecture.cache_bytes(length, itemsize),
        seconds=_seconds(store, source.settings, work, pending.n_tasks) if store else None,
    )


def _count(pending: Pending, context: str) -> Counter[str]:
    """One context's prefills and replays, the tokens of each, and its most new tokens."""
    build, counts = cache(pending.model.source.prompter.build), Counter[str]()
    replayed: dict[tuple, bool] = {}
    for cell, row, *_ in pending.tasks_of(context):
        prompt = build(row, cell.style)
        prefill = (
            prompt.context.tokens,
            cell.settings.prefill_chunk and (cell.press.unquantised, cell.policy.ratio, cell.policy.pairs),
        )
        scorers = cell.press.scorers(cell.policy.budget(len(prompt.context.tokens)))
        replayed[prefill] = replayed.get(prefill, False) or any(isinstance(s, ContextScorer) for s in scorers)
        counts["new"] += 0 if row.is_fed else prompt.max_new_tokens
    for (tokens, _), replays in replayed.items():
        counts.update(prefills=1, prefill=len(tokens), replays=replays, replay=replays * len(tokens))
    return counts


def _seconds(store: Store, model: ModelSettings, work: dict[str, int], n_answers: int) -> float | None:
    """At the stored results' pace: by context token for prefills and replays, and by new token for the rest."""

    def weights(settings: dict) -> tuple:
        return settings.get("revision"), settings.get("dtype")

    device = model.device.partition(":")[0]

    seconds, tokens, n_results = defaultdict[str, float](float), defaultdict[str, float](float), 0
    timed = [run for run in store.runs() if weights(run.cell.config["model"]) == weights(model.model_dump())]
    for run in islice((run for run in reversed(timed) if store.progress(run).devices == [device]), TIMED_RUNS):
        rows = list({row.answer_key: row for row in run.rows}.values())
        sharing = Counter(row.context_key for row in rows)  # a context's time is divided among its rows
        for row, result in store.results(run.cell.key, rows[:: len(rows) // TIMED_ROWS + 1]):
            n_results += 1
            tokens["new"] += result.generated_tokens
            for phase, spent in result.seconds.items():
                seconds[phase if phase in SHARED_PHASES else "new"] += spent
                if phase in SHARED_PHASES and spent:
                    tokens[phase] += result.context_tokens / sharing[row.context_key]
    if not n_results or any(work.get(phase) and not tokens[phase] for phase in SHARED_PHASES):
        return None
    expected = min(work.get("new", 0) or n_answers, n_answers * tokens["new"] / n_results)
    shared = sum(work[phase] * seconds[phase] / tokens[phase] for phase in SHARED_PHASES if work.get(phase))
    return shared + expected * seconds["new"] / max(tokens["new"], 1)
