"""The library as users call it."""

import gc
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvexp
from kvexp.errors import KvexpError
from kvexp.presses import Scorer
from tests.support.runs import PRESETS, live_bytes, make_row, mask_of, text

TEXT, QUESTIONS = text(150), ["Who?", "And what does the mill keep?"]
EVICTING = "press.compression_interval=2 press.target_size=20"


def test_the_five_lines_of_the_readme(capsys):
    code = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.S)[1]
    assert len(list(filter(None, code.splitlines()))) == 5
    exec(code, {})
    printed = capsys.readouterr().out
    assert "Mara Voss" in printed and "900" in printed


def test_every_preset_gives_the_grids_masks_and_answers(tiny, model, needs):
    overrides = {p: f"{needs[p]} {EVICTING * ('decoding' in p or p.startswith('cam_'))}".split() for p in PRESETS}
    rows = [make_row(TEXT, question, index) for index, question in enumerate(QUESTIONS)]
    grid = tiny.grid([f"{press} ratio=0.6 {' '.join(own)}" for press, own in overrides.items()], rows)
    document = model.prefill(TEXT)
    for (press, own), results in zip(overrides.items(), grid, strict=True):
        options = {key.removeprefix("press."): yaml.safe_load(value) for key, value in (o.split("=") for o in own)}
        small = document.compress(press, ratio=0.6, **options)
        for answer, result in zip(small.ask(QUESTIONS, max_new_tokens=6), results, strict=True):
            assert answer == result.prediction and np.array_equal(answer.keep, mask_of(result)), press
            assert answer.first_token_logprobs == pytest.approx(result.first_token_logprobs, abs=1e-3), press
        if press == "finch":
            small = document.compress(press, ratio=0.6, question=QUESTIONS[1])
        if "compression_interval" not in options:
            assert np.array_equal(small.keep, mask_of(result)) and small.nbytes == result.cache_bytes, press


def test_a_document_is_read_once_and_each_scorer_runs_once(model, passes):
    calls = []

    class Counted(Scorer):
        reads = "hidden"

        def score(self, layer):
            calls.append(layer.number)
            return layer.hidden[:, :2].T

    def long_passes():
        return ["replay" if start else "prefill" for start, n_tokens in passes if n_tokens >= len(TEXT)]

    document = model.prefill(TEXT)
    for ratio in (0.3, 0.8):
        for press in ("snapkv", "kvzip", "block_keydiff", "critical_adakv_snapkv", Counted()):
            small = document.compress(press, ratio=ratio)
            small.ask("Who?", 2), small.ask(QUESTIONS, 2), small.chat().ask("Why?", 2), small.fidelity("Who?", 2)
    document.compress("kvzip", budget=9, structure_demotion=0.1).perplexity("rope", "Who?")
    assert long_passes() == ["prefill", "replay"] and calls == [0, 1, 2]

    passes.clear()
    small.ask([f"{number}?" for number in range(8)], max_new_tokens=5)
    assert len(passes) <= 5


def test_scores_tokens_and_bytes(model):
    document = model.prefill("a <b>é & $1$\x1b", system="Be brief.")
    small = document.compress("knorm", ratio=0.5)
    n_tokens, n_kept = len(small.tokens), len(small.tokens) // 2
    assert "".join(small.tokens).endswith("a <b>é & $1$\x1b") and "Be brief." in "".join(document.tokens)
    assert small.scores.shape == small.keep.shape == (3, 2, n_tokens) and document.keep.all()
    assert (small.scores.where(small.keep, torch.inf).amin(2) >= small.scores.where(~small.keep, -1e9).amax(2)).all()
    assert (small.nbytes, document.nbytes) == (3 * 2 * n_kept * 2 * 8 * 4, 3 * 2 * n_tokens * 2 * 8 * 4)
    page = small._repr_html_()
    assert page.count("<span") == n_tokens and "<b" not in page and "&lt;" in page and "\x1b" not in page
    assert f"token 5: {small.keep[..., 5].sum()} of 6 heads" in page

    small.scores.zero_(), small.keep.zero_()
    assert torch.equal(document.compress("knorm", ratio=0.5).keep, small.keep) and small.scores.any()
    assert torch.equal(model.compress("a <b>é & $1$\x1b", "knorm", 0.5, system="Be brief.").keep, small.keep)


@pytest.mark.parametrize(("press", "options"), [("kvzip", {}), ("prefill_decoding", {"target_size": 300})])
def test_dropping_the_document_frees_its_cache(model, press, options):
    model.prefill(TEXT).compress(press, **options).ask("Who?", 2)
    gc.collect()
    gc.disable()  # freeing must not wait for the cycle collector
    try:
        before, document = live_bytes(), model.prefill(text(2000))
        small, whole, alive = document.compress(press, ratio=0.9, **options), document.nbytes, weakref.ref(document)
        answer = small.ask("Who?", 4)
        del document
        held = live_bytes() - before
    finally:
        gc.enable()
    assert alive() is None and small.nbytes <= held < whole / 3 and small.ask("Who?", 4) == answer


def test_a_callers_model_stays_usable_and_nothing_is_written(model, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_folder), AutoTokenizer.from_pretrained(tiny_folder)
    tokens = torch.arange(3, 40)[None]
    before = network.generate(tokens, max_new_tokens=5, do_sample=False)
    own, ours = (each.prefill(TEXT).compress("kvzip", 0.5) for each in (kvexp.load(network, tokenizer), model))
    assert torch.equal(own.keep, ours.keep) and own.ask(QUESTIONS, 6) == ours.ask(QUESTIONS, 6)
    assert torch.equal(network.generate(tokens, max_new_tokens=5, do_sample=False), before)
    assert not list(tmp_path.iterdir())


def test_a_truncated_text_is_cut_once(model, passes):
    document = model.prefill(text(5000), truncate="middle")
    document.ask(["Who?", text(300)], 2)
    assert len(document.tokens) == 4096 - 1024 and [start for start, _ in passes].count(0) == 1


class Broken(Scorer):
    def score(self, layer):
        return 1 / 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("kvexp.load('smolm2_135m')", "Did you mean smollm2_135m"),
        ("kvexp.load(folder, dtyp='float32')", "model.dtyp is not a setting"),
        ("kvexp.load(folder, dtype=torch.int8)", "model.dtype=int8"),
        ("kvexp.load(torch.nn.Linear(1, 1))", "needs its tokenizer"),
        ("kvexp.load(7)", "takes a preset"),
        ("model.prefill(b'text')", "must be a string, not bytes"),
        ("model.prefill('a\\ud800')", "not valid Unicode"),
        ("model.prefill('a' * 5000)", "the document has a context of 5002 tokens"),
        ("model.prefill('a', sytem='b')", "sytem is not a keyword"),
        ("document.compress('snapvk')", "Did you mean snapkv"),
        ("document.compress('../model/qwen3_8b')", "is unknown"),
        ("document.compress(None)", "must be a preset or a scorer"),
        ("document.compress(7)", "is not a Scorer"),
        ("document.compress('snapkv', ratio=80)", "ratio=80.*from 0 to 1"),
        ("document.compress('snapkv', ratio=float('nan'))", "ratio=nan"),
        ("document.compress('snapkv', ratio=0.5, budget=9)", "not both"),
        ("document.compress('snapkv', window=9)", "press.window is not an option"),
        ("document.compress('snapkv', window_size=-1)", "press.window_size=-1"),
        ("document.compress('streaming_llm', demotion='structure')", "position alone"),
        ("document.compress(Broken())", "Broken raised ZeroDivisionError"),
        ("document.compress('finch').keep", "give it to compress as question="),
        ("document.compress('think').scores", "has no scores"),
        ("document.ask(None)", "a question must be a string"),
        ("document.ask(['Who?', 3])", "must be a string, not int"),
        ("document.ask('Who?', max_new_tokens=0)", "max_new_tokens=0"),
        ("document.ask('Who?', max_new_tokens=10**9)", "window of 4096"),
        ("document.ask('Who?', samples=0)", "samples=0"),
        ("document.ask('Who?', top_p=0.9)", "need a temperature"),
        ("document.ask('Who?', temperature=-1)", "sampling.temperature=-1"),
        ("document.ask('Who?', sampling='hot')", "sampling=hot is unknown"),
        ("document.ask('Who?', max_tokens=5)", "max_tokens is not a keyword"),
        ("document.ask('Who?', history=['Hi'])", "pairs"),
        ("document.chat().ask(['Who?'])", "must be a string"),
        ("document.chat().ask('Who?', samples=2)", "one history"),
        ("document.perplexity('')", "no reference"),
    ],
)
def test_bad_arguments(model, tiny_folder, call, message):
    with pytest.raises(KvexpError, match=message):
        eval(call, globals(), {"model": model, "folder": tiny_folder, "document": model.prefill("a rope")})
