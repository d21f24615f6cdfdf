"""Which rows a run uses: seeded, stratified by task, and nested."""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Iterable

from kvexp.data.limits import MAX_ROWS, TOO_MANY
from kvexp.data.settings import DatasetSettings, check_tasks
from kvexp.errors import KvexpError


def sample_size(available: int, settings: DatasetSettings) -> int:
    size = available if settings.fraction is None else max(1, round(available * settings.fraction))
    return min(size, settings.limit or size)


def select(tasks: Iterable[str], settings: DatasetSettings, *, seed: int, source: str) -> list[int]:
    """The chosen places, in order, given the task of every row of the source.

    A row's priority is a hash of the seed, its task and its number within the task. It depends on nothing else, so
    a larger sample contains a smaller one, and one task's sample ignores the other tasks.
    """
    places = defaultdict(list)
    for place, task in enumerate(tasks):
        places[task].append(place)
    check_tasks(settings.tasks or (), places, source)
    if sum(sample_size(len(places[task]), settings) for task in settings.tasks or places) > MAX_ROWS:
        raise KvexpError(f"{source}: {TOO_MANY}; lower dataset.limit or dataset.fraction")
    chosen = []
    for task in settings.tasks or places:
        ranked = (
            (hashlib.sha256(f"{seed}/{task}/{number}".encode()).digest(), place)
            for number, place in enumerate(places[task])
        )
        chosen += [place for _, place in heapq.nsmallest(sample_size(len(places[task]), settings), ranked)]
    return sorted(chosen)
