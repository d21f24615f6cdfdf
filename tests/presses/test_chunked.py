"""Eviction during the prefill, against one dense pass of the stock model with masks."""

import pytest
import torch

import kvexp
from kvexp.errors import MeaninglessCell
from kvexp.presses import Budget, chunked
from kvexp.presses.catalog import bind_press, build_press
from kvexp.presses.scoring import score_context
from tests.support.families import FAMILIES
from tests.support.models import save_model
from tests.support.naive import Naive
from tests.support.prompts import context_tokens
from tests.support.runs import BARE, PRESETS, Lab, assert_same, make_row, mask_of, settings_for, text

ROW = make_row(text(100), max_new_tokens=2)


def pressed(lab, spec, chunk):
    return bind_press(build_press(settings_for(*spec.split()).press, 0, chunk), lab.model.architecture)


def dense_logits(lab, folder, spec, chunk, monkeypatch):
    """Runs a cell, and then the stock model with each key hidden from the chunks after the cut that it left at."""
    cuts, cut = [], chunked._Reader.cut
    monkeypatch.setattr(chunked._Reader, "cut", lambda *given: cuts.append(cut(*given)) or cuts[-1])
    result, prompt = lab.one(f"{spec} prefill_chunk={chunk}", ROW), lab.prompt(spec, ROW)
    tokens, n_context = [*prompt.context.tokens, *prompt.question], len(prompt.context.tokens)
    hidden = {
        n: torch.zeros(2, len(tokens), len(tokens), dtype=torch.bool) for n in lab.model.architecture.compressible
    }
    assert len(cuts) == -(-n_context // chunk)
    for number, layers in enumerate(cuts, 1):
        stop = min(number * chunk, n_context)
        for mask, pairs in zip(hidden.values(), layers, strict=True):
            for head in range(2):
                kept = set(pairs.origins[head][pairs.keep[head]].tolist())
                mask[head, stop:, sorted(set(range(stop)) - kept)] = True
    naive = Naive(folder)
    hidden |= {reader: hidden[source] for reader, source in naive.sources.items() if source in hidden}
    return result, naive.logits(tokens, hidden)[-1].log_softmax(-1)


@pytest.mark.parametrize(
    "spec",
    [
        "keydiff ratio=0.7",
        "adakv_snapkv press.window_size=4 ratio=0.8 press.structure_demotion=0.1",
        "tova press.allocator=Global budget=9",
    ],
)
def test_several_chunks_equal_a_dense_pass_with_masks(tiny, tiny_folder, monkeypatch, spec):
    result, expected = dense_logits(tiny, tiny_folder, spec, 16, monkeypatch)
    for token, logprob in result.first_token_logprobs.items():
        assert logprob == pytest.approx(float(expected[token]), abs=1e-3)
    plain = tiny.one(spec, ROW)
    assert result.kept_per_head.sum() == plain.kept_per_head.sum() and result.keep != plain.keep
    assert result.peak_cache_bytes == result.cache_bytes + 16 * 3 * 2 * 2 * 8 * 4 < plain.peak_cache_bytes


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4, shared layers", "qwen3_next"])
def test_windows_sinks_shared_pairs_and_recurrent_state_carry_over(tmp_path, monkeypatch, family):
    model_type, changes = FAMILIES[family]
    lab = Lab(save_model(tmp_path, model_type, **changes))
    result, expected = dense_logits(lab, tmp_path, "tova ratio=0.7 press.allocator=AdaKV", 10, monkeypatch)
    for token, logprob in result.first_token_logprobs.items():
        assert logprob == pytest.approx(float(expected[token]), abs=1e-3)


def test_one_chunk_equals_the_plain_prefill(tiny):
    specs = ["snapkv press.window_size=8", "compactor press.allocator=AdaKV"]
    results = tiny.grid([*specs, *(f"{spec} prefill_chunk=102" for spec in specs)], [ROW])
    for [plain], [whole] in zip(results[:2], results[2:], strict=True):
        assert_same(plain, whole)


@pytest.mark.parametrize(
    "press", ["keydiff", "snapkv press.window_size=8", "cur press.allocator=AdaKV", "kvzap_mlp_head"]
)
def test_so_do_two_if_the_first_fits_the_budget(tiny, needs, press):
    spec, row = f"{press} {needs[press]} {BARE} ratio=0.3", make_row(bytes(range(33, 127)).decode())  # no ties
    [plain], [halves] = tiny.grid([spec, f"{spec} prefill_chunk=50"], [row])
    assert_same(plain, halves)


def test_the_first_layer_keeps_what_block_keydiff_simulates(tiny):
    """Its keys depend on no earlier cut."""
    [real], [simulated] = tiny.grid(
        ["keydiff budget=32 prefill_chunk=16", "block_keydiff budget=32 press.block_size=16"], [ROW]
    )
    assert (mask_of(real) == mask_of(simulated)).all((1, 2)).tolist() == [True, False, False]


def test_every_preset_keeps_its_budget_or_is_refused(tiny, needs):
    prompt, refused = context_tokens(tiny, ROW), set()
    prefilled = score_context(tiny.model, prompt, (), True, True)
    for preset in PRESETS:
        try:
            press = pressed(tiny, f"{preset} {needs[preset]}", 40)
        except MeaninglessCell as error:
            assert "needs the whole context" in str(error)
            refused.add(preset)
            continue
        own, compression = chunked.compress_in_chunks(press, tiny.model, prompt, Budget(0.6))
        press.start_decoding(own)
        if press.uses_ratio:
            assert compression.counts.sum() == press.compress(prefilled, Budget(0.6)).counts.sum(), preset
    assert {"kvzip", "attention_matching", "finch", "chunkkv", "merging_knorm", "snap_think"} < refused
    assert not refused & {"compactor", "fastkvzip", "kvzap_mlp", "pyramidkv", "duo_attention", "prefill_decoding"}


def test_the_library_gives_the_grids_mask_without_a_whole_prefill(tiny, tiny_folder, monkeypatch):
    expected, model = mask_of(tiny.one("keydiff budget=20 prefill_chunk=16", ROW)), kvexp.load(str(tiny_folder))
    later = model.prefill(ROW.context).compress("keydiff", budget=20, prefill_chunk=16)
    monkeypatch.setattr("kvexp.library.compression.room_for_cache", lambda model: 0)
    direct = model.compress(ROW.context, "keydiff", budget=20, prefill_chunk=16)
    assert (later.keep.numpy() == expected).all() and (direct.keep.numpy() == expected).all()
    assert direct.scores.shape == expected.shape


def test_it_has_no_effect_where_the_context_stays_whole(tiny):
    for spec in ("no_press", "decoding_knorm", "knorm ratio=0"):
        assert tiny.cell(f"{spec} prefill_chunk=8").key == tiny.cell(spec).key
    assert tiny.cell("knorm prefill_chunk=8").key != tiny.cell("knorm").key


def test_compactor_scores_the_tokens_at_the_seams_of_chunks(tiny):
    prompt = context_tokens(tiny, ROW)
    scores = chunked.compress_in_chunks(pressed(tiny, "compactor", 40), tiny.model, prompt, Budget(0.5))[1].scores
    assert (scores[..., 8:-4] != 0).all() and not scores[..., :8].any()


def test_fastkvzips_window_is_a_share_of_the_whole_context(tiny, needs):
    result = tiny.one(f"fastkvzip {needs['fastkvzip']} press.window_ratio=0.2 ratio=0.7 prefill_chunk=10", ROW)
    assert mask_of(result)[..., -20:].all()
