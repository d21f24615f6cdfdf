from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from kvexp.results.analysis.intervals import correct, estimate, paired
from tests.results.stand_ins import make_rows

TRIALS = 400


def bounds(found):
    return found["low"], found["high"]


def test_the_score_is_the_mean_of_task_means_over_labelled_rows():
    rows = make_rows(["a"], 4) + make_rows(["b"], 1)
    found = estimate(rows, [100, 0, 50, None, 100])
    assert (found["mean"]["value"], found["mean"]["rows"]) == (75, 4)
    assert {task: one["value"] for task, one in found["tasks"].items()} == {"a": 50, "b": 100}
    assert estimate(rows, [None] * 5) is None


def test_agrees_with_scipys_stratified_bootstrap():
    rng = np.random.default_rng(0)
    easy, hard = 100 * rng.beta(8, 1, 400), 100 * rng.beta(1, 3, 150)
    found = estimate(make_rows(["easy"], 400) + make_rows(["hard"], 150), [*easy, *hard])

    def mean_of_means(a, b, axis):
        return (a.mean(axis) + b.mean(axis)) / 2

    expected = stats.bootstrap((easy, hard), mean_of_means, method="percentile", rng=rng).confidence_interval
    assert bounds(found["mean"]) == pytest.approx(expected, abs=0.12)  # of a width of 3.5
    assert bounds(found["tasks"]["hard"]) == pytest.approx(stats.ttest_1samp(hard, 0).confidence_interval(), abs=0.25)
    assert found["mean"]["note"] == ""


@pytest.mark.parametrize("second_task", ["a", "b"])
def test_asking_a_context_again_adds_no_certainty(second_task):
    rows, scores = make_rows(["a"], 40), list(100 * np.random.default_rng(0).random(40))
    again = [replace(row, key=f"{row.key} again", task=second_task) for row in rows]
    assert bounds(estimate(rows + again, scores * 2)["mean"]) == pytest.approx(bounds(estimate(rows, scores)["mean"]))


@pytest.mark.parametrize(
    ("right", "rows", "note"),
    [(1, 1, "few rows"), (3, 8, "few rows"), (0, 50, "no variation"), (498, 500, "little variation")],
)
def test_without_enough_to_resample_the_bound_is_the_exact_binomial_one(right, rows, note):
    found = estimate(make_rows(["a"], rows), [100] * right + [0] * (rows - right))["mean"]
    assert found["note"] == note
    assert bounds(found) == pytest.approx(100 * np.array(stats.binomtest(right, rows).proportion_ci()))


def test_identical_runs_get_a_bound_and_not_zero_width():
    scores = [0, 100] * 25
    found = paired(make_rows(["a"], 50), scores, scores)["mean"]
    unseen = 100 * (1 - 0.025 ** (1 / 50))  # the largest share of differing rows that 50 draws could have missed
    assert (found["value"], found["note"]) == (0, "no variation")
    assert bounds(found) == pytest.approx((-unseen, unseen))


def test_one_row_a_task_is_too_few_however_many_tasks():
    found = estimate(make_rows(map(str, range(12)), 1), [100] * 9 + [0] * 3)["mean"]
    assert found["note"] == "few rows"
    assert bounds(found) == pytest.approx(100 * np.array(stats.binomtest(9, 12).proportion_ci()))


def test_an_unbounded_value_has_no_interval_on_few_rows():
    assert bounds(estimate(make_rows(["a"], 3), [0.1, 7.0, 0.4], "unbounded")["mean"]) == (None, None)


def test_a_graded_difference_with_many_ties_is_about_as_narrow_as_students():
    second = np.array([40.0, 12.5, 66.7, 0, 28.6, 50, 100, 18.2, 33.3, 0, 80, 22.2])
    first = second + np.array([0, 15, 0, 0, 0, 0, 0, 13, 0, 0, 0, 0])
    found = paired(make_rows(["a"], 12), first, second)["mean"]
    student = stats.ttest_rel(first, second).confidence_interval()
    assert (found["wins"], found["losses"], found["ties"], found["note"]) == (2, 0, 10, "")
    assert 1 < (found["high"] - found["low"]) / (student.high - student.low) < 1.7


@pytest.mark.parametrize("scale", ["score", "unbounded"])
def test_without_ties_a_difference_is_the_paired_t_test(scale):
    first, second = 100 * np.random.default_rng(1).random((2, 8))
    found, expected = paired(make_rows(["a"], 8), first, second, scale)["mean"], stats.ttest_rel(first, second)
    assert (*bounds(found), found["p"]) == pytest.approx((*expected.confidence_interval(), expected.pvalue))
    assert found["wins"] == (first > second if scale == "score" else first < second).sum()


@pytest.mark.parametrize(("wins", "losses", "ties"), [(5, 0, 7), (8, 1, 91), (3, 30, 7), (4, 4, 0)])
def test_right_or_wrong_rows_get_mcnemars_exact_test(wins, losses, ties):
    first, second = [100] * wins + [0] * losses + [100] * ties, [0] * wins + [100] * losses + [100] * ties
    found = paired(make_rows(["a"], len(first)), first, second)["mean"]
    assert found["p"] == pytest.approx(stats.binomtest(wins, wins + losses).pvalue)


def test_holms_correction():
    table = [{"mean": {"p": p}, "tasks": {"a": {"p": 0.3}}, "turns": {}} for p in (0.04, 0.005, 0.6, 0.03)]
    correct(table)
    assert [one["mean"]["p_holm"] for one in table] == pytest.approx([0.09, 0.02, 0.6, 0.09])
    assert [one["tasks"]["a"]["p_holm"] for one in table] == [1] * 4


def graded_coverage(rows, differing, shift, trials=TRIALS):
    """The same for scores like F1, and the median width over that of a t-interval.

    A share `differing` of the rows get a new answer, whose score is drawn afresh and then scaled by `shift`.
    """
    rng, records = np.random.default_rng(0), make_rows(["a"], rows)
    truth, hits, widths = differing * (shift - 1) * 40, 0, []
    for _ in range(trials):
        second, fresh = 100 * rng.beta(2, 3, (2, rows))
        first = np.where(rng.random(rows) < differing, shift * fresh, second)
        low, high = bounds(paired(records, first, second)["mean"])
        hits += low <= truth <= high
        if (first != second).any():
            widths.append((high - low) / 2 / stats.sem(first - second) / stats.t.ppf(0.975, rows - 1))
    return hits / trials, float(np.median(widths))


@pytest.mark.parametrize(("rows", "differing", "shift"), [(12, 1 / 6, 0.5), (50, 0.1, 0), (50, 1, 0.5)])
def test_the_interval_of_a_graded_difference_covers_the_truth_and_is_not_wasteful(rows, differing, shift):
    covered, width = graded_coverage(rows, differing, shift)
    assert covered > 0.925 and width < 1.6


def coverage(tasks, contexts, questions, trials=TRIALS):
    """How often the paired interval holds the true difference between two presses that answer right or wrong.

    A row's difficulty is standard normal, most of it its context's, and each press sees it with some noise of its
    own. A press is right where the difficulty is below its skill, so its true score is the normal CDF of that.
    """
    rng = np.random.default_rng(0)
    rows = make_rows([f"task{i}" for i in range(tasks)], contexts * questions)
    rows = [replace(row, cluster_key=str(row.index // questions)) for row in rows]
    skills = np.linspace(-0.3, 0.9, tasks)[:, None, None] + np.array([0.3, 0])[:, None, None, None]  # [press, task]
    truth = 100 * (stats.norm.cdf(skills[0]) - stats.norm.cdf(skills[1])).mean()
    hits = 0
    for _ in range(trials):
        shared, by_press = rng.normal(size=(1, tasks, contexts, 1)), rng.normal(size=(2, tasks, contexts, 1))
        difficulty = (
            0.6**0.5 * shared + 0.3**0.5 * by_press + 0.1**0.5 * rng.normal(size=(2, tasks, contexts, questions))
        )
        first, second = (100.0 * (difficulty < skills)).reshape(2, -1).tolist()
        low, high = bounds(paired(rows, first, second)["mean"])
        hits += low <= truth <= high
    return hits / trials


@pytest.mark.parametrize(("tasks", "contexts", "questions"), [(4, 50, 1), (8, 8, 1), (2, 25, 6)])
def test_the_paired_interval_covers_the_truth_95_times_in_100(tasks, contexts, questions):
    assert coverage(tasks, contexts, questions) == pytest.approx(0.95, abs=0.03)  # 2.75 standard errors


@pytest.mark.parametrize(("tasks", "contexts"), [(8, 1), (1, 5)])
def test_the_bound_for_few_rows_covers_it_at_least_as_often(tasks, contexts):
    assert coverage(tasks, contexts, 1, trials=200) >= 0.95
