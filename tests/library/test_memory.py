"""Memory is bounded, and what is reported of it is what is held."""

import gc
from dataclasses import replace

import pytest
import torch

import kvexp
from kvexp.engine import memory
from kvexp.engine.decode import Decoder
from kvexp.library import capacity, group
from kvexp.presses import Transform
from tests.support.models import save_model
from tests.support.runs import live_bytes, make_row, text

EVICTING = "decoding_knorm press.compression_interval=8 press.target_size=32"
PAIR, TOKEN = 2 * 8 * 4, 3 * 2 * 2 * 8 * 4  # bytes in the tiny model


@pytest.fixture
def endless(tiny, monkeypatch):
    monkeypatch.setattr(tiny.model, "end_tokens", frozenset())
    return tiny


@pytest.fixture
def batches(monkeypatch):
    """The number of sequences in each step."""
    sizes, step = [], Decoder.step
    monkeypatch.setattr(Decoder, "step", lambda self: sizes.append(len(self.live)) or step(self))
    return sizes


def held_at_the_last_step(lab, spec, rows, monkeypatch):
    """Counts every tensor in the process, once: that takes long."""
    held, step, n_steps = [], Decoder.step, rows[-1].max_new_tokens
    last = lab.prompt(spec, rows[-1]).question

    def measured(self):
        if not held and any(tuple(s.question) == last and len(s.tokens) >= n_steps * 0.75 for s in self.live):
            held.append(live_bytes())
        return step(self)

    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "step", measured)
        gc.disable()  # freeing must not wait for the cycle collector
        try:
            before = live_bytes()
            lab.grid([spec], rows)
        finally:
            gc.enable()
    return held[0] - before


def test_ten_times_the_questions_or_the_answer_take_no_more_memory(endless, monkeypatch):
    def held(spec, n_questions, n_tokens):
        rows = [make_row(text(1000), f"{n:02}?", n, n_tokens) for n in range(n_questions)]
        return held_at_the_last_step(endless, f"{spec} batch_size=2", rows, monkeypatch)

    gc.collect()
    for spec in ("knorm", "decoding_knorm press.compression_interval=2 press.target_size=800"):
        assert held(spec, 40, 8) <= 1.2 * held(spec, 4, 8)
    assert held(EVICTING, 1, 400) <= 1.2 * held(EVICTING, 1, 40)


def test_memory_is_linear_in_the_question(tiny):
    def peak(length):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            tiny.one("knorm", make_row(text(50), text(length), max_new_tokens=2))
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        return max(torch.tensor([event.self_cpu_memory_usage for event in events]).cumsum(0))

    assert 0 < peak(2400) <= 10 * peak(240)  # memory comes in pages of 256 tokens, so the shorter nearly fills one


def test_a_decoding_press_reserves_its_budget_and_not_its_answers(endless, batches, monkeypatch):
    monkeypatch.setattr(capacity, "room_for_cache", lambda model: 2000 * TOKEN)
    rows = [make_row(text(10, n), max_new_tokens=250) for n in range(8)]
    monkeypatch.setattr(endless.model, "end_tokens", frozenset(range(0, 259, 8)))  # so that the test is short
    for spec, fits in ((EVICTING, True), ("knorm", False)):
        batches.clear()
        endless.grid([spec], rows)
        assert (max(batches) > 4) == fits


def test_contexts_that_fit_only_in_chunks_share_a_batch(endless, batches, monkeypatch):
    monkeypatch.setattr(capacity, "room_for_cache", lambda model: 700 * TOKEN)
    endless.grid(["knorm budget=20 prefill_chunk=100"], [make_row(text(400, n), max_new_tokens=2) for n in range(3)])
    assert batches == [3]


def test_answers_that_outgrow_their_reservation_go_on_in_a_smaller_batch(endless, batches, monkeypatch):
    rows = [make_row(text(20, n), max_new_tokens=100) for n in range(6)]
    [expected] = endless.grid(["knorm"], rows)
    monkeypatch.setattr(group, "RESERVED_TOKENS", 4)
    monkeypatch.setattr(capacity, "room_for_cache", lambda model: 600 * TOKEN)
    batches.clear()
    [results] = endless.grid(["knorm"], rows)
    assert [r.prediction for r in results] == [r.prediction for r in expected]
    assert batches[0] == 6 > batches[-1] and sum(batches) <= 6 * 100  # no token is decoded twice


def test_the_peak_follows_the_budget(endless):
    row = make_row(text(48), "Who?", max_new_tokens=60)
    [whole], [cut], [evicting] = endless.grid(["no_press", "knorm ratio=0.9", EVICTING], [row])
    n_fed = len(endless.prompt("no_press", row).question) + 59
    assert (whole.peak_cache_bytes, cut.peak_cache_bytes) == ((50 + n_fed) * TOKEN, (4 + n_fed) * TOKEN)
    assert evicting.peak_cache_bytes == (50 + n_fed - 59 + 7) * TOKEN  # until its first cut
    assert evicting.cache_bytes == evicting.kept_per_head.sum() * PAIR <= 40 * TOKEN
    assert (
        whole.full_cache_bytes == cut.full_cache_bytes == cut.covered_bytes == whole.cache_bytes / 2 == 50 * TOKEN / 2
    )
    assert endless.one("knorm ratio=0.9", replace(row, max_new_tokens=2)).peak_cache_bytes == 50 * TOKEN


class Biased(Transform):
    def apply(self, cache, prefilled, budget):
        return cache.replacing({n: replace(p, bias=p.keys[..., 0].abs()) for n, p in enumerate(cache.layers)})


def test_bytes_count_biases_and_layers_that_are_not_compressed(model, tmp_path):
    assert model.prefill(text(98)).compress("knorm", transform=Biased()).nbytes == 3 * 2 * 50 * (PAIR + 4)
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    sliding = kvexp.load(save_model(tmp_path, "gemma3_text", sliding_window=16, layer_types=layers), check=False)
    small = sliding.prefill(text(98)).compress("knorm")
    assert small.nbytes == 2 * (50 + 2 * 15) * PAIR and f"hold {100 / 130:.0%} of the cache" in repr(small)


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 900, "job/memory.current": 500}),
        ("0::/", {"memory.max": 900, "memory.current": 700, "memory.stat": "anon 500\ninactive_file 200"}),
        ("5:cpu:/a\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 500}),
    ],
)
def test_a_cgroups_limit_counts(tmp_path, monkeypatch, own, files):
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    assert memory.free_bytes(torch.device("cpu")) > 10**6
    for name, content in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert memory.free_bytes(torch.device("cpu")) == 400


def test_the_fullest_gpu_decides(tiny, monkeypatch):
    monkeypatch.setattr(tiny.model, "devices", {0: "cuda:0", 1: "cuda:1", 2: "cuda:1"})
    monkeypatch.setattr(memory, "free_bytes", {"cuda:0": 1000, "cuda:1": 600}.get)
    assert memory.room_for_cache(tiny.model) == 900


def test_refusals_of_memory_are_recognised():
    assert memory.is_out_of_memory(RuntimeError("could not create a primitive"))
    assert not memory.is_out_of_memory(RuntimeError("could not create a primitive descriptor for a matmul primitive"))
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(2**60, dtype=torch.uint8)
    assert memory.is_out_of_memory(refusal.value)
