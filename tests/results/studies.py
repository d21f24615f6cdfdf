"""Grids of stand-in results with seeds, quantisers and samples, and what the analysis makes of them."""

from dataclasses import replace

from kvexp.results.analysis.points import group
from kvexp.results.analysis.runs import analyse
from tests.results.stand_ins import fill, make_cell, make_result


def cell(press="kvzip", ratio=0.5, *, seed=None, quant=None, code="", **settings):
    """With a `seed`, the press draws from it."""
    made = make_cell(press, ratio, **settings)
    config = made.config | {"seed": seed or 0, "quant": {"name": quant or "none"}}
    key = made.key + "".join(f"/{part}" for part in (seed, quant, code) if part not in (None, ""))
    return replace(made, key=key, config=config, code=code, parts={press: code} if code else {})


def study(store, rows, outcomes, **common):
    """Store a grid in which each cell gives its scores, or fields of its results, by record; return its analyses."""
    by_key, places = {one.key: found for one, found in outcomes}, {id(row): i for i, row in enumerate(rows)}

    def result(one, row):
        found = by_key[one.key][places[id(row)]]
        fields = found if isinstance(found, dict) else {"score": found}
        removed = one.config["ratio"] or 0
        return make_result(**{"achieved_ratio": removed, "cache_bytes": round(1000 * (1 - removed))} | common | fields)

    return analyse(store, store.grid(fill(store, [one for one, _ in outcomes], rows, result)).runs)


def one_group(analyses):
    [found] = group(analyses)
    return found


def right(count, of):
    """Scores with the first `count` rows right."""
    return [100] * count + [0] * (of - count)
