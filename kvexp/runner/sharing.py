"""One prefill, compressed for every cell, in as few caches as will serve them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvexp.engine.cache import Cache
from kvexp.engine.prefill import ContextTokens
from kvexp.engine.shared import SharedCache
from kvexp.models.model import Model
from kvexp.presses.scorers.base import ContextScorer
from kvexp.presses.scoring import Prefilled, as_failure, score_context
from kvexp.runner.footprint import Footprint
from kvexp.runner.plan import Cell


@dataclass(frozen=True, eq=False)
class Place:
    """Where a cell's cache is. Cells that keep the same pairs have the same `shared` and `member`."""

    shared: SharedCache
    member: int
    footprint: Footprint
    seconds: dict[str, float]  # by phase, the shared ones that this cell needed among them


def compress_all(
    model: Model, prompt: ContextTokens, cells: Sequence[Cell]
) -> tuple[Prefilled, dict[str, Place | str]]:
    """By cell key, a place or the reason why there is none."""
    n_tokens = len(prompt.tokens)
    budgets = {cell: cell.budget(n_tokens) for cell in cells}
    scorers = dict.fromkeys(scorer for cell in cells for scorer in cell.press.scorers(budgets[cell]))
    prefilled = score_context(model, prompt, scorers, keep_queries=any(cell.press.holds_queries for cell in cells))

    places: dict[str, Place | str] = {}
    groups: dict[tuple, dict[bytes, Cache]] = {}  # caches over the same tensors, by mask
    found = []
    for cell in cells:
        began = time.perf_counter()
        try:
            compression = cell.press.compress(prefilled, budgets[cell])
        except Exception as error:
            places[cell.key] = str(as_failure(error, "the press"))
            continue
        cache, keep = compression.cache, compression.keep.cpu()
        tensors = tuple((id(pairs.keys), id(pairs.values)) for pairs in cache.layers)
        group, mask = (cell.press.decoding is not None, cache.position, tensors), np.packbits(keep.numpy()).tobytes()
        groups.setdefault(group, {}).setdefault(mask, cache)
        demoted = None if compression.demoted is None else compression.demoted.cpu()
        footprint = Footprint(
            keep, compression.counts.cpu(), n_tokens, compression.floors, demoted, compression.pair_share
        )
        seconds = prefilled.seconds | {"compress": time.perf_counter() - began}
        if not any(isinstance(scorer, ContextScorer) for scorer in cell.press.scorers(budgets[cell])):
            seconds["replay"] = 0.0
        found.append((cell, group, list(groups[group]).index(mask), footprint, seconds))
    prefilled.context.memo.clear()  # it refers back to the context, which would keep the whole cache alive

    shared = {group: SharedCache(list(caches.values()), editable=group[0]) for group, caches in groups.items()}
    for cell, group, member, footprint, seconds in found:
        places[cell.key] = Place(shared[group], member, footprint, seconds)
    return prefilled, places
