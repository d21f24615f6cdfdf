"""Conversations, perplexity, sampling and thinking, in the library and in a grid, against the stock model."""

import math
from dataclasses import replace
from itertools import chain, cycle

import pytest
import torch
from transformers import AutoTokenizer

import kvexp
from kvexp.runner.tasks import Task
from tests.support.models import TEMPLATE
from tests.support.naive import Naive
from tests.support.runs import make_row, text

TEXT, QUESTIONS, REFERENCES = text(80), ("Who?", "And why?", "When?"), ("Nobody.", "For tar.", "At ten.")
# As Qwen3's does, it writes a reply one way while it is the last, and another way afterwards.
REWRITING = (
    "{% for m in messages %}<|user|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think></think>{% endif %}"
    "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>\n<think></think>{% endif %}"
)
SAMPLED = "sampling.temperature=1.5 sampling.top_k=50"


@pytest.fixture(scope="module")
def naive(tiny_folder):
    return Naive(tiny_folder)


@pytest.fixture
def tokenizer(tiny_folder):
    return AutoTokenizer.from_pretrained(tiny_folder)


def stock_prompt(tokenizer, questions, replies, system=None):
    contents = [*chain(*zip([TEXT + questions[0], *questions[1:]], [*replies, None], strict=True))][:-1]
    messages = [{"role": r, "content": c} for r, c in zip(cycle(["user", "assistant"]), contents, strict=False)]
    messages = [{"role": "system", "content": system}] * bool(system) + messages
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False, return_dict=False)


def assert_first_logprobs(logprobs, logits):
    best = logits[-1].log_softmax(-1).topk(5)
    assert logprobs == pytest.approx(dict(zip(best.indices.tolist(), best.values.tolist(), strict=True)), abs=1e-3)


def turns(references=REFERENCES, **fields):
    history = tuple(zip(QUESTIONS, references, strict=True))
    return [make_row(TEXT, asked, history=history[:n], turn=n, **fields) for n, asked in enumerate(QUESTIONS)]


@pytest.mark.parametrize("template", [TEMPLATE, REWRITING], ids=["plain", "rewriting"])
def test_a_chat_gives_the_stock_models_logprobs_on_every_turn(naive, tokenizer, template, passes):
    tokenizer.chat_template = template
    document = kvexp.load(naive.network, tokenizer, check=False).prefill(TEXT, system="Be brief.")
    small = document.compress("knorm", 0.5)
    for cached, keep in ((document, {}), (small, dict(enumerate(small.keep)))):
        chat, replies = cached.chat(), []
        for n, question in enumerate(QUESTIONS):
            answer = chat.ask(question, max_new_tokens=5)
            tokens = stock_prompt(tokenizer, QUESTIONS[: n + 1], replies, "Be brief.")
            assert_first_logprobs(answer.first_token_logprobs, naive.masked_logits(tokens, keep))
            replies.append(str(answer))
    assert [start for start, _ in passes].count(0) == 1


@pytest.mark.parametrize(
    ("history", "references"), [("reference", REFERENCES), ("model", REFERENCES), ("reference", ("", "For tar.", ""))]
)
def test_a_grids_turns_share_one_prefill(tiny, naive, tokenizer, passes, history, references):
    [results] = tiny.grid([f"no_press history={history}"], turns(references, system="Be brief."))
    assert [start for start, _ in passes].count(0) == 1
    replies = [(history == "reference" and given) or r.prediction for given, r in zip(references, results, strict=True)]
    for n, result in enumerate(results):
        tokens = stock_prompt(tokenizer, QUESTIONS[: n + 1], replies[:n], "Be brief.")
        assert_first_logprobs(result.first_token_logprobs, naive.logits(tokens))


@pytest.mark.parametrize("history", ["model", "reference"])
def test_a_last_turn_is_the_same_alone_and_with_stored_replies(tiny, passes, history):
    spec, rows = f"snapkv press.window_size=4 history={history} fidelity=true {SAMPLED}", turns(("Nobody.", "", ""))
    [results], cell = tiny.grid([spec], rows), tiny.cell(spec)
    n_passes = []
    for replies in ((), tuple(result.prediction for result in results[:2])):
        passes.clear()
        [[outcome]] = tiny.worker([cell]).run(iter([[Task(cell.key, rows[2], replies=replies)]]))
        assert outcome.result.prediction == results[2].prediction
        assert outcome.result.kl == pytest.approx(results[2].kl, abs=1e-4)
        n_passes.append(len(passes))
    assert n_passes[1] < n_passes[0]


def test_a_chat_is_the_grids_conversation_with_the_answer_prefix_in_its_history(tiny, model):
    [results] = tiny.grid(["knorm history=model"], turns(answer_prefix="Well,"))
    chat = model.compress(TEXT, "knorm").chat()
    assert [chat.ask(question, 6, "Well,") for question in QUESTIONS] == [result.prediction for result in results]
    assert chat.history[0] == ("Who?", "Well," + results[0].prediction)


def test_perplexity_equals_the_stock_models_and_takes_one_pass(tiny, model, naive, tokenizer, passes):
    def nll(prompt, reference, keep):
        logprobs = naive.masked_logits(prompt + reference, keep)[len(prompt) - 1 : -1].log_softmax(-1)
        return -float(logprobs.gather(1, torch.tensor(reference)[:, None]).mean())

    reference, document = " and then " + text(50, 1), model.prefill(TEXT)
    fed, small = tokenizer.encode(reference), document.compress("knorm", 0.5)
    asked = stock_prompt(tokenizer, ["Who?"], [])
    passes.clear()
    found = [math.log(each.perplexity(reference, "Who?")) for each in (document, small)]
    assert len(passes) == 2
    assert found == pytest.approx([nll(asked, fed, {}), nll(asked, fed, dict(enumerate(small.keep)))], abs=1e-3)
    plain = nll(tokenizer.encode(TEXT), fed, {})
    assert math.log(document.perplexity(reference)) == pytest.approx(plain, abs=1e-3)

    rows = [make_row(TEXT, question, answers=(reference,), metric="perplexity") for question in ("Who?", "")]
    whole, cut, followed = tiny.grid(["no_press", "knorm", "knorm fidelity=true"], rows)
    assert [whole[0].nll, cut[0].nll, followed[0].nll] == pytest.approx([*found, found[1]], abs=1e-3)
    assert whole[1].nll == pytest.approx(plain, abs=1e-3) and followed[0].kl > 0.01
    assert whole[0].generated_tokens == len(fed) and not whole[0].cut_off


def test_samples_share_a_prefill_and_depend_on_neither_cell_nor_batch(tiny, model, passes):
    def predictions(specs, samples, row):
        cells = [tiny.cell(f"{spec} {SAMPLED}") for spec in specs]
        job = [Task(cell.key, row, sample=sample) for cell in cells for sample in samples]
        found = {(o.cell_key, o.sample): o.result for some in tiny.worker(cells).run(iter([job])) for o in some}
        return [[found[cell.key, sample].prediction for sample in samples] for cell in cells]

    row = make_row(TEXT, max_new_tokens=8)
    whole, idle, cut = predictions(["no_press", "decoding_knorm", "knorm"], range(6), row)
    assert [start for start, _ in passes].count(0) == 1
    assert whole == idle != cut and len(set(whole)) == 6
    assert predictions(["knorm batch_size=1"], [5, 2], replace(row, index=9, answers=("tar",))) == [[cut[5], cut[2]]]
    assert predictions(["knorm seed=1"], [0], row) != [cut[:1]]

    small = model.prefill(TEXT).compress("knorm")
    assert small.ask(["Who?", "Why?"], 8, temperature=1.5, top_k=50, samples=6)[0] == cut
    assert small.ask("Who?", 8, temperature=0, samples=2) == [small.ask("Who?", 8)] * 2


def test_reasoning_is_parted_from_the_answer(model, tiny, monkeypatch):
    reply = [*model.prompter.encode("Hm, tar?</think>\n\nA rope."), 0]  # the template has opened the tag

    def scripted(self, logits, seeds, steps):
        return torch.tensor([reply[step] for step in steps])

    monkeypatch.setattr("kvexp.engine.sampling.Sampling.draw", scripted)
    document = model.prefill(TEXT, thinking=True)
    whole, cut = (document.ask("Who?", n_tokens, sampling="reasoning") for n_tokens in (len(reply), 3))
    assert (whole, whole.reasoning, whole.cut_off) == ("A rope.", "Hm, tar?", False)
    assert (cut, cut.reasoning, cut.cut_off) == ("", "Hm,", True)
    result = tiny.one("knorm thinking=true sampling.temperature=1", make_row(TEXT, max_new_tokens=99))
    assert (result.prediction, result.reasoning, result.generated_tokens) == ("A rope.", "Hm, tar?", len(reply))
