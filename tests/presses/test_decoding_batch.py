"""Decoding rules on many sequences at once, each against a naive statement of its rule."""

from dataclasses import replace

import pytest
import torch

from kvexp.engine import forcing, tails
from kvexp.engine.decode import Decoder
from kvexp.presses import Scorer
from kvexp.presses.decoding import threshold
from kvexp.presses.decoding.cut import Cut
from kvexp.presses.scorers import RKV
from kvexp.presses.scoring import score_context
from tests.engine.caches import ContextTokens, finish, pressed, tokens
from tests.support.families import FAMILIES
from tests.support.models import save_model
from tests.support.naive import Naive
from tests.support.runs import Lab, make_row, text

CUT = "press.compression_interval=5 press.target_size=14"
PROMPTS = [(tokens(30), tokens(4, 1)), (tokens(3, 2), tokens(2, 3)), (tokens(30, 4), tokens(19, 5))]


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(tails, "PAGE", 16)
    monkeypatch.setattr(threshold, "PAGE", 16)
    monkeypatch.setattr(forcing, "CHUNK", 8)


class Parity(Scorer):
    """Known without the model: low where position, head and layer add up to a multiple of 3."""

    reads = "cache"

    def score(self, layer):
        heads = torch.arange(2)[layer.heads, None]
        return ((layer.positions + heads + layer.number) % 3).float() + layer.positions / 1000


class Fussy(Scorer):
    reads = "cache"

    def score(self, layer):
        return layer.keys.norm(dim=-1) * (torch.nan if layer.fingerprint == Fussy.victim else 1)


def parity(n_tokens):
    return (torch.arange(n_tokens) + torch.arange(2)[:, None] + torch.arange(3)[:, None, None]) % 3


def assert_naive(naive, context, sequence, hidden):
    """`hidden[layer, head, query, key]`; its last query says what is held at the end."""
    fed = context + sequence.question + sequence.tokens[:-1]
    logits = naive.logits(fed, dict(enumerate(hidden[:, :, :-1, :-1])))
    assert sequence.tokens == logits[-len(sequence.tokens) :].argmax(-1).tolist()
    held = [[(~head[-1, :-1]).nonzero()[:, 0].tolist() for head in layer] for layer in hidden]
    assert [[head[head >= 0].tolist() for head in layer] for layer in sequence.kept] == held


@pytest.mark.parametrize("protect", [False, True])
def test_periodic_cuts(tiny, tiny_folder, protect):
    spec = f"decoding_knorm press.while_decoding.scorer={__name__}.Parity {CUT} press.n_recent=3"
    spec += f" press.protect_prompt={protect}"
    sequences = finish(tiny.model, [pressed(tiny, spec, *prompt, 30) for prompt in PROMPTS])
    for (context, question), sequence in zip(PROMPTS, sequences, strict=True):
        n_prompt, n_passes, peak = len(context + question), 0, 0
        size = n_prompt + len(sequence.tokens)
        hidden, scores = torch.zeros(3, 2, size, size, dtype=torch.bool), parity(size) + torch.arange(size) / 1000
        for end in range(n_prompt, size):
            n_passes += 1
            peak = max(peak, int((~hidden[:, :, end, :end]).sum()))
            if n_passes == 5 or (end == n_prompt and len(question) >= 14):
                n_passes = 0
                for mask, worth in zip(hidden.flatten(0, 1), scores.flatten(0, 1), strict=True):
                    alive = [t for t in range(end) if not mask[end, t]]
                    sure = alive[-3:] + [t for t in alive[:-3] if t < n_prompt and protect][:10]
                    mask[end:, sorted(alive, key=lambda t: (t not in sure, -worth[t]))[14:]] = True
        assert_naive(Naive(tiny_folder), context, sequence, hidden)
        assert sequence.peak_pairs == peak
        assert bool(sequence.evictor.floors["long_prompt"]) == (protect and n_prompt > 10)


@pytest.mark.parametrize("protect", [False, True])
def test_a_threshold_tests_each_token_as_it_leaves_the_window(tiny, tiny_folder, protect):
    rule = threshold.DMS(scorer=Parity(), threshold=0.5, sliding_window_size=6, protect_prompt=protect)
    sequences = [pressed(tiny, "no_press", *prompt, 60) for prompt in PROMPTS]
    for (context, _), sequence in zip(PROMPTS, sequences, strict=True):
        prompt = ContextTokens(tokens=tuple(context), texts=(), encode=list)
        sequence.evictor = rule.start(score_context(tiny.model, prompt, rule.probes()), None)
    for (context, question), sequence in zip(PROMPTS, finish(tiny.model, sequences), strict=True):
        n_prompt = len(context + question)
        places = torch.arange(n_prompt + len(sequence.tokens))
        tested = places >= (n_prompt if protect else len(context) - 6)
        # The question is one pass, and sees all that was there before it.
        has_left = (places[:, None] - places > 6) & (places[:, None] >= n_prompt)
        assert_naive(
            Naive(tiny_folder), context, sequence, has_left & (tested & (parity(len(places)) == 0))[:, :, None]
        )


@pytest.mark.parametrize(
    "spec",
    [
        f"decoding_adakv_snapkv press.window_size=3 press.hidden_states_buffer_size=1 {CUT}",
        f"decoding_tova {CUT}",
        f"decoding_rkv {CUT}",
        f"decoding_random press.n_recent=2 {CUT}",
        f"cam_tova {CUT}",
        "decoding_keydiff press.compression_interval=3 press.target_compression_ratio=0.6",
        "kvzap_mlp press.decoding=true press.threshold=0 press.sliding_window_size=4",
    ],
)
def test_batched_resumed_and_forced_answers_evict_as_one_decoded_alone(tiny, needs, spec):
    spec = f"{spec} {needs[spec.split()[0]]}"
    alone = [finish(tiny.model, [pressed(tiny, spec, *prompt, 24)])[0] for prompt in PROMPTS]
    for options in (lambda s: {}, lambda s: {"tokens": s.tokens[:13]}, lambda s: {"tokens": s.tokens, "forced": True}):
        again = [pressed(tiny, spec, *prompt, 24, **options(s)) for prompt, s in zip(PROMPTS, alone, strict=True)]
        for first, second in zip(alone, finish(tiny.model, again), strict=True):
            assert (first.tokens, first.peak_pairs) == (second.tokens, second.peak_pairs)
            assert all(torch.equal(a[a >= 0], b[b >= 0]) for a, b in zip(first.kept, second.kept, strict=True))


def test_a_fault_on_one_row_spares_those_cut_with_it(tiny):
    sequences = [
        pressed(tiny, f"decoding_knorm press.while_decoding.scorer={__name__}.Fussy {CUT}", tokens(30, n), [5], 9)
        for n in range(3)
    ]
    Fussy.victim, decoder = sequences[1].evictor.blanks[0].fingerprint, Decoder(tiny.model)
    decoder.admit(sequences)
    while decoder.live:
        decoder.step()
    assert [str(sequence.error) for sequence in sequences] == ["None", "layer 0: a score is NaN", "None"]


def test_a_nan_at_a_threshold_fails_its_row_alone(tiny):
    rule, sequences = threshold.DMS(scorer=Fussy(), threshold=1), [pressed(tiny, "no_press", *p, 4) for p in PROMPTS]
    Fussy.victim = None
    for (context, _), sequence in zip(PROMPTS, sequences, strict=True):
        prompt = ContextTokens(tokens=tuple(context), texts=(), encode=list)
        sequence.evictor = rule.start(score_context(tiny.model, prompt, rule.probes()), None)
    Fussy.victim = sequences[1].evictor.blanks[0].fingerprint
    assert Decoder(tiny.model).admit(sequences) == [sequences[1]] and "NaN" in str(sequences[1].error)


def test_heads_of_unequal_length_are_scored_with_their_own_sinks(tmp_path, monkeypatch):
    lab = Lab(save_model(tmp_path, FAMILIES["gpt_oss"][0], **FAMILIES["gpt_oss"][1]))
    spec, seen, apply = f"decoding_adakv_snapkv press.window_size=2 {CUT}", [], Cut._raw
    monkeypatch.setattr(Cut, "_raw", lambda *given: seen.append(apply(*given)) or seen[-1])

    def scores():
        seen.clear()
        finish(lab.model, [pressed(lab, spec, tokens(30, n), [5], 16) for n in range(8)])
        return list(seen)

    together = scores()
    monkeypatch.setattr("kvexp.presses.decoding.cut.HEADWISE", ())
    torch.testing.assert_close(together, scores())


def test_think_discounts_the_contexts_pairs_alone(tiny):
    row = make_row(text(8), max_new_tokens=30)
    [whole], [thin] = tiny.grid(["decoding_knorm", "decoding_knorm press.transform=ThinK ratio=0.5"], [row])
    token = whole.cache_bytes / whole.kept_per_head[0, 0]
    assert thin.cache_bytes == thin.peak_cache_bytes == (thin.kept_per_head[0, 0] - 0.25 * thin.context_tokens) * token


def test_rkv_equals_its_formula(tiny, monkeypatch):
    monkeypatch.setattr("kvexp.presses.scorers.rkv.COSINES_AT_ONCE", 500)
    generator, n = torch.Generator().manual_seed(0), 40
    keys, queries = torch.randn(2, n, 8, generator=generator), torch.randn(2, 2, 11, 8, generator=generator)
    blank = pressed(tiny, "decoding_rkv", tokens(5), [5], 1).evictor.blanks[0]
    found = RKV().score(replace(blank, keys=keys, queries=queries))
    for head in range(2):
        attention = (queries[head, :, -8:] @ keys[head, :-8].T / 8**0.5).amax(0).softmax(-1).mean(0)
        importance = torch.stack([attention[max(0, t - 3) : t + 4].max() for t in range(n - 8)])
        cosines = torch.cosine_similarity(keys[head, :, None], keys[head], dim=-1).fill_diagonal_(0)
        for row in cosines:
            row[max((t for t in range(n) if row[t] > 0.5), default=0)] = 0
        torch.testing.assert_close(found[head, :-8], 0.1 * importance - 0.9 * cosines.mean(0).softmax(0)[:-8])
    assert RKV().ends(n).window == 8
