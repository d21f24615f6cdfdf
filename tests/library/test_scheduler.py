"""What is shared, what a fault reaches, and how the batch is filled and resumed."""

from dataclasses import replace

import pytest
import torch

from kvexp.engine.decode import Decoder
from kvexp.presses import Scorer, Transform
from kvexp.runner import worker
from kvexp.runner.tasks import Task
from tests.support.runs import assert_same, make_row, text

ROW = make_row(text(80), max_new_tokens=8)
EVICTING = "decoding_knorm press.compression_interval=4 press.target_size=30"


class Mirrored(Transform):
    def apply(self, cache, prefilled, budget):
        return cache.replacing({n: pairs.masked(pairs.keep.flip(1)) for n, pairs in enumerate(cache.layers)})


class Biased(Transform):
    def apply(self, cache, prefilled, budget):
        return cache.replacing({n: replace(p, bias=3 * p.keys[..., 0]) for n, p in enumerate(cache.layers)})


class Narrowed(Transform):
    def apply(self, cache, prefilled, budget):
        return cache.replacing({0: replace(cache.layers[0], keys=cache.layers[0].keys[..., :4])})


class Raises(Scorer):
    reads = "hidden"

    def score(self, layer):
        raise ValueError("no")


class RaisesLater(Raises):
    reads = "cache"


@pytest.fixture
def admissions(monkeypatch):
    """How many sequences enter each time."""
    sizes, admit = [], Decoder.admit
    monkeypatch.setattr(Decoder, "admit", lambda self, some: sizes.append(len(some)) or admit(self, some))
    return sizes


@pytest.mark.parametrize("copied", [True, False])
def test_cells_share_only_when_their_final_caches_are_equal(tiny, admissions, monkeypatch, copied):
    if not copied:  # as for built-in transforms, which return the tensors that they were given
        monkeypatch.setattr("kvexp.presses.compression._copy", lambda pairs: pairs)
    specs = ["knorm", *(f"knorm press.transform={__name__}.{name}" for name in ("Mirrored", "Biased")), "chunk_knorm"]
    results = [result for [result] in tiny.grid(specs, [ROW])]
    assert admissions == [3] and len({tuple(result.first_token_logprobs.items()) for result in results}) == 3
    for spec, result in zip(specs, results, strict=True):
        assert_same(result, tiny.one(spec, ROW))


def test_one_presss_fault_fails_one_cell(tiny):
    faulty = [f"{EVICTING} press.while_decoding.scorer={__name__}.{name}" for name in ("Raises", "RaisesLater")]
    faulty += [f"knorm press.scorer={__name__}.Raises fidelity=true", f"knorm press.transform={__name__}.Narrowed"]
    faulty += [f"{faulty[1]} fidelity=true"]
    sound = [EVICTING, "knorm fidelity=true"]
    outcomes = [outcome for [outcome] in tiny.outcomes(sound + faulty, [ROW])]
    assert all(outcome.result is None and "row 0 (task test)" in outcome.error for outcome in outcomes[2:])
    for spec, outcome in zip(sound, outcomes, strict=False):
        assert_same(outcome.result, tiny.one(spec, ROW))


def test_the_batch_is_refilled_in_large_groups(tiny, admissions):
    rows = [make_row(text(30, n), max_new_tokens=2 + 7 * n % 23) for n in range(40)]
    tiny.grid(["knorm batch_size=16"], rows)
    assert admissions[0] == 16 and sum(admissions) == 40 and min(admissions[:-1]) >= 4


def test_the_batch_regrows_after_running_out_of_memory(tiny, monkeypatch):
    sizes, step = [], Decoder.step

    def failing_at_first(self):
        sizes.append(len(self.live))
        if len(sizes) <= 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return step(self)

    rows = [make_row(text(30), f"{n}?", max_new_tokens=4) for n in range(60)]
    [expected] = tiny.grid(["knorm batch_size=16"], rows)
    monkeypatch.setattr(Decoder, "step", failing_at_first)
    [results] = tiny.grid(["knorm batch_size=16"], rows)
    assert sizes[0] > 12 and sizes[3] <= 2 and max(sizes[3:]) > 12
    assert [r.prediction for r in results] == [r.prediction for r in expected]


@pytest.mark.parametrize("sampling", ["", "sampling.temperature=1"])
def test_every_partial_answer_resumes_to_the_same_result(tiny, monkeypatch, sampling):
    monkeypatch.setattr(worker, "PROGRESS_SECONDS", 0)
    cells = [tiny.cell(f"{spec} {sampling} fidelity=true") for spec in ("no_press", "knorm", EVICTING)]
    row = replace(ROW, max_new_tokens=12)

    def run(tasks):
        return [outcome for some in tiny.worker(cells).run(iter([tasks])) for outcome in some]

    outcomes = run([Task(cell.key, row, sample=1) for cell in cells])
    final = {outcome.cell_key: outcome.result for outcome in outcomes if outcome.is_final}
    progress = [outcome for outcome in outcomes if not outcome.is_final]
    assert len(progress) == len(set(progress)) > 15
    for outcome in progress[::4] + progress[-3:]:
        *later, last = run([Task(outcome.cell_key, row, sample=outcome.sample, partial=outcome.partial)])
        assert all(len(each.partial) > len(outcome.partial) for each in later)
        assert_same(last.result, expected := final[outcome.cell_key])
        assert (last.result.kl, last.result.peak_cache_bytes) == pytest.approx(
            (expected.kl, expected.peak_cache_bytes), abs=1e-4
        )
