"""References, seeds, samples, turns, perplexity, bytes and safe ratios, on results whose right numbers are plain."""

import math
from dataclasses import replace
from statistics import stdev

import numpy as np
import pytest
from scipy import stats

from kvexp.errors import KvexpError
from kvexp.results.analysis.compare import compare
from kvexp.results.analysis.metrics import scalars
from kvexp.results.analysis.points import group
from kvexp.results.analysis.runs import analyse
from kvexp.results.analysis.safety import verdicts
from kvexp.results.report import wording
from tests.results.stand_ins import VERSIONS, make_rows
from tests.results.studies import cell, one_group, right, study

ROWS = make_rows(["a"], 20)


def partners(analyses, role="reference"):
    return {a.name: [other.name for other in a.against[role]] for a in analyses if role in a.against}


def test_the_reference_is_paired_at_each_ratio_with_its_most_alike_variant(store):
    cells = [
        cell(p, r, demotion=d, reference="kvzip") for p in ("mine", "kvzip") for r in (0.5, 0.9) for d in (0, 0.25)
    ]
    cells += [cell("mine", 0.7, reference="kvzip"), cell("no_press", reference="kvzip")]
    analyses = study(store, ROWS, [(one, right(i + 5, 20)) for i, one in enumerate(cells)])
    assert partners(analyses) == {
        f"mine ratio={r}{d}": [f"kvzip ratio={r}{d}"] for r in (0.5, 0.9) for d in ("", " demotion=0.25")
    }
    assert scalars(analyses[0])["vs_reference/mean"] == -20


def test_a_reference_may_come_from_an_earlier_grid_and_is_missed_otherwise(store):
    mine = [(cell("mine", reference="kvzip"), right(9, 20))]
    assert "reference=kvzip has no complete run" in wording.cautions(study(store, ROWS, mine))[0]
    study(store, ROWS, [(cell(), right(5, 20))])
    [again] = study(store, ROWS, mine)
    assert (scalars(again)["vs_reference/mean"], wording.cautions([again])) == (20, [])


def test_compare_takes_press_names_and_corrects_across_ratios(store):
    counts = {("mine", 0.5): 18, ("mine", 0.9): 15, ("mine", 0.95): 1, ("kvzip", 0.5): 12, ("kvzip", 0.9): 5}
    study(store, ROWS, [(cell(*key), right(count, 20)) for key, count in counts.items()])
    comparison = compare(store, "mine", "kvzip")
    table = comparison.table()
    assert table[["ratio", "difference", "wins", "losses", "ties"]].values.tolist() == [
        [0.5, 30, 6, 0, 14],
        [0.9, 50, 10, 0, 10],
    ]
    assert list(table["p"]) == pytest.approx([2 / 2**6, 2 / 2**10])
    assert list(table["p_holm"]) == pytest.approx([2 / 2**6, 4 / 2**10])
    assert comparison.unpaired == ["mine ratio=0.95"]
    assert list(compare(store, "kvzip ratio=.90", "mine", by_task=True).table()["task"]) == ["a", "mean of tasks"]
    for words, message in [
        (("mien", "kvzip"), "no press of that name. Its presses are kvzip, mine"),
        (("mine ratio=0.3", "kvzip"), "values of ratio are 0.5, 0.9, 0.95"),
        (("mine ratio=0.95", "kvzip"), "no two complete, scored runs"),
    ]:
        with pytest.raises(KvexpError, match=message):
            compare(store, *words)


def test_compare_uses_the_last_version_and_rows_and_runs_from_earlier_grids(store):
    study(store, make_rows(["pilot"], 4), [(cell("mine", code="old1"), right(4, 4)), (cell(), right(0, 4))])
    study(store, ROWS, [(cell("no_press"), right(20, 20)), (cell(), right(10, 20))])
    [old] = study(store, ROWS, [(cell("mine", code="old1"), right(11, 20))])
    [new] = study(store, ROWS, [(cell("mine", code="new2"), right(13, 20))])
    assert (old.name, new.name) == ("mine ratio=0.5 code=old1", "mine ratio=0.5 code=new2")

    def lines(a, b):
        return compare(store, a, b).table()[["name_a", "name_b", "rows", "difference"]].values.tolist()

    assert lines("mine", "kvzip") == [["mine ratio=0.5", "kvzip ratio=0.5", 20, 15]]
    assert lines("mine", "mine code=old1") == [[new.name, old.name, 20, 10]]
    assert lines("no_press", "mine") == [["no_press", "mine ratio=0.5", 20, 35]]


def test_seeds_on_the_same_rows_are_pooled_and_add_no_rows(store):
    seeds = [(cell("random", seed=seed, reference="kvzip"), right(count, 20)) for seed, count in enumerate((4, 6, 11))]
    analyses = study(store, ROWS, [*seeds, (cell(reference="kvzip"), right(12, 20))])
    pooled, _ = one_group(analyses).points
    assert (pooled.name, pooled.estimates["mean"]["value"]) == ("random ratio=0.5", pytest.approx(35))
    assert pooled.spread() == pytest.approx(stdev([20, 30, 55]))
    assert pooled.differences["reference"]["mean"]["value"] == pytest.approx(-25)
    [line] = compare(store, "kvzip", "random").table().itertuples()
    assert (line.rows, line.difference, line.seeds_a, line.seeds_b) == (20, pytest.approx(25), 1, 3)
    assert line.spread_b == pytest.approx(pooled.spread())


def test_seeds_that_draw_their_own_rows_are_pooled_into_more_rows(store):
    runs = []
    for seed in (0, 1):
        rows = [replace(row, key=f"{row.key}/{seed}", cluster_key=f"{row.key}/{seed}", answer_key="") for row in ROWS]
        cells = [replace(one, config=one.config | {"seed": seed}) for one in (cell("no_press"), cell())]
        runs += [a.run for a in study(store, rows, [(cells[0], right(20, 20)), (cells[1], right(10 + 4 * seed, 20))])]
    _, point = one_group(analyse(store, runs)).points
    difference = point.differences["baseline"]["mean"]
    assert (difference["rows"], difference["value"], difference["losses"]) == (40, -40, 16)


def test_a_point_with_an_unfinished_seed_has_no_score(store):
    [done] = study(store, ROWS, [(cell("random", seed=0), right(20, 20))])
    grid = store.grid(store.add_grid("", [(done.cell, ROWS), (cell("random", seed=1), ROWS)], VERSIONS))
    [point] = one_group(analyse(store, grid.runs)).points
    assert (point.status, point.estimates) == ("incomplete", None)


def sampled(rows, samples):
    return [replace(row, sample=sample, answer_key="") for row in rows for sample in range(samples)]


def test_samples_give_pass_at_1_the_majority_the_length_and_the_peak(store):
    votes = ["RRxy", "Rxxy", "RRxx", "R---", "----"]  # R is right, and - gives no answer
    results = [
        {"score": 100 * (vote == "R"), "vote": vote.strip("-") or None, "cut_off": vote == "-"}
        | {"generated_tokens": 10 * place, "peak_cache_bytes": 100 + place}
        for row in votes
        for place, vote in enumerate(row)
    ]
    [analysis] = study(store, sampled(ROWS[:5], 4), [(cell(), results)])
    expected = {"score/mean": 30, "majority/mean": 50, "tokens/generated": 15, "tokens/cut_off": 7 / 20}
    assert {name: scalars(analysis)[name] for name in expected} == pytest.approx(expected)
    assert (scalars(analysis)["cache/peak_bytes"], analysis.summary["scores"]["mean"]["rows"]) == (101.5, 5)


def test_more_samples_of_the_same_problems_add_no_certainty_and_pair_with_fewer(store):
    [once] = study(store, ROWS, [(cell(), right(12, 20))])
    [often] = study(store, sampled(ROWS, 8), [(cell("tova"), right(12 * 8, 20 * 8))])
    assert often.summary["scores"] == once.summary["scores"]
    assert list(compare(store, often.run.id, once.run.id).table()["ties"]) == [20, 20]


def test_turns_are_scored_apart(store):
    rows = [replace(row, key=f"{row.key}/{turn}", turn=turn, answer_key="") for row in ROWS[:4] for turn in (0, 1)]
    whole, pressed = study(store, rows, [(cell("no_press"), [100] * 8), (cell(), [100, 0, 100, 0, 100, 0, 0, 100])])
    expected = {"score_by_turn/0": 75, "score_by_turn/1": 25, "score/mean": 50, "vs_baseline_by_turn/1": -75}
    assert expected.items() <= scalars(pressed).items()
    table = compare(store, pressed.run.id, whole.run.id).table()
    assert dict(zip(table["task"], table["difference"], strict=True)) == {
        "a": -50,
        "turn 0": -25,
        "turn 1": -75,
        "mean of tasks": -50,
    }


def test_perplexity_is_paired_with_the_baseline(store):
    rng = np.random.default_rng(0)
    whole = rng.uniform(2, 4, 20)
    pressed = whole + rng.uniform(0, 0.2, 20)
    outcomes = [
        (c, [{"score": None, "nll": x} for x in nll]) for c, nll in ((cell("no_press"), whole), (cell(), pressed))
    ]
    analyses = study(store, ROWS, outcomes)
    metrics, expected = scalars(analyses[1]), stats.ttest_rel(pressed, whole).confidence_interval()
    assert metrics["perplexity"] == pytest.approx(math.exp(pressed.mean()))
    assert (metrics["nll_vs_baseline/mean_low"], metrics["nll_vs_baseline/mean_high"]) == pytest.approx(expected)
    [line] = compare(store, "kvzip", "no_press").table().itertuples()
    assert (line.measure, line.wins, line.losses) == ("nll", 0, 20)
    assert verdicts(one_group(analyses)) == []


def test_the_frontier_and_pairs_at_equal_bytes(store):
    def run(one, count, size):
        return one, [{"score": score, "cache_bytes": size} for score in right(count, 20)]

    outcomes = [run(cell("no_press"), 18, 1000), run(cell("no_press", quant="fp8"), 18, 505), run(cell(), 15, 500)]
    outcomes += [run(cell(ratio=0.75), 9, 250), run(cell(quant="fp8"), 14, 253), run(cell(ratio=0.6), 13, 400)]
    found = one_group(study(store, ROWS, outcomes, full_cache_bytes=1000))
    assert {point.name: point.mean("cache_share") for point in found.frontier} == {
        "no_press quant=fp8": 0.505,
        "kvzip ratio=0.5": 0.5,
        "kvzip ratio=0.5 quant=fp8": 0.253,
        "kvzip ratio=0.75": 0.25,
    }
    assert found.bytes_differ_from_ratios

    def other(a, b, **options):
        return list(compare(store, a, b, **options).table()["name_b"])

    assert other("kvzip quant=fp8", "kvzip") == ["kvzip ratio=0.5"]
    assert other("kvzip quant=fp8", "kvzip", by="bytes") == ["kvzip ratio=0.75"]
    assert other("no_press quant=fp8", "kvzip") == ["kvzip ratio=0.5"]


def verdict(store, baseline, curve, **settings):
    outcomes = [(cell(ratio=ratio, **settings), scores) for ratio, scores in curve.items()]
    [found] = verdicts(
        one_group(study(store, make_rows(["a"], len(baseline)), [(cell("no_press"), baseline), *outcomes]))
    )
    return found


@pytest.mark.parametrize(("rows", "margin", "more"), [(58, 5, 1), (59, 5, None), (12, 5, 47), (100, 2, 49)])
def test_identical_answers_need_59_contexts_for_5_points_and_149_for_2(store, rows, margin, more):
    found = verdict(store, right(rows - 2, rows), {0.5: right(rows - 2, rows)}, margin=margin)
    assert (found.more_rows, found.safe is None) == (more, more is not None)


def test_the_search_for_a_safe_ratio_stops_at_the_first_that_fails(store):
    curve = {0.9: right(90, 100), 0.25: right(90, 100), 0.75: right(70, 100), 0.5: right(92, 100)}
    found = verdict(store, right(90, 100), curve)
    assert (wording.safe_amount(found), wording.safe_limit(found)) == ("ratio=0.5", "ratio=0.75 loses 20.0 points")


def test_the_rows_that_a_ratio_is_said_to_need_are_enough(store):
    baseline, scores = right(40, 50), [0] * 4 + right(39, 46)  # four rows lost and three won
    times = 1 + verdict(store, baseline, {0.5: scores}).more_rows / 50
    for factor, passes in ((math.floor(times), False), (math.ceil(times), True)):
        rows = make_rows([f"x{factor}"], 50 * factor)
        analyses = study(store, rows, [(cell("no_press"), baseline * factor), (cell(), scores * factor)])
        assert bool(verdicts(one_group(analyses))[0].safe) == passes


def test_runs_on_other_rows_or_models_are_grouped_apart(store):
    analyses = study(store, ROWS, [(cell(model=model), right(3, 20)) for model in "xy"])
    assert [(one.title, one.points[0].name) for one in group(analyses)] == [
        ("x, synthetic", "kvzip ratio=0.5"),
        ("y, synthetic", "kvzip ratio=0.5"),
    ]
