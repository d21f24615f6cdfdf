"""Presses on models whose layers are not all alike: sinks and windows, shared pairs, recurrent state, LongRoPE."""

from dataclasses import replace

import pytest
import torch

from kvexp.engine import forcing
from kvexp.engine.feed import feed
from kvexp.engine.gradients import replay_with_gradients
from kvexp.engine.pages import SharedCache
from kvexp.engine.prefill import ContextTokens, prefill
from kvexp.engine.replay import attend_with_focus, replay
from kvexp.engine.sequence import Sequence
from kvexp.errors import MeaninglessCell
from kvexp.models.seam import state_bytes
from tests.engine.caches import finish, pressed, random_masks, tokens
from tests.support.checkpoints import FOLDERS
from tests.support.families import FAMILIES
from tests.support.models import save_model
from tests.support.naive import Naive
from tests.support.runs import PRESETS, Lab, make_row, text

KINDS = "gpt_oss", "gemma4, shared layers", "qwen3_5", "phi3 longrope"
CONTEXT, LATER = tokens(70), tokens(9, 1)  # past the windows, and into LongRoPE's long range


@pytest.fixture(scope="module", params=KINDS)
def kind(request, tmp_path_factory):
    model_type, changes = FAMILIES[request.param]
    lab = Lab(folder := save_model(tmp_path_factory.mktemp("kind"), model_type, **changes))
    lab.model = lab.model.for_length(len(CONTEXT))
    return lab, Naive(folder)


def prefilled(model):
    layers = []
    return prefill(model, ContextTokens(tokens=tuple(CONTEXT), texts=(), encode=list), layers.append), layers


def assert_follows(sequence, logits):
    """`logits` are the stock model's for the tokens of the answer."""
    assert sequence.tokens == logits.argmax(-1).tolist()
    first = logits[0].log_softmax(-1)
    assert sequence.first_logprobs == pytest.approx({n: float(first[n]) for n in sequence.first_logprobs}, abs=1e-3)


def test_every_preset_that_needs_no_download_runs(kind):
    lab, specs = kind[0], []
    for press in sorted(set(PRESETS) - set(FOLDERS) - {"duo_attention_on_the_fly", "per_layer_snapkv"}):
        cuts = "compression_interval" in lab.cell(press).settings.press.model_extra
        specs.append(press + " press.compression_interval=2 press.target_size=40" * cuts)
    assert len(lab.grid(specs, [make_row(text(70), max_new_tokens=3)])) > 35


def test_a_text_fed_in_parts_and_masked_between_them_equals_masked_attention(kind):
    (lab, naive), question = kind, tokens(3, 2)
    model, windows = lab.model, lab.model.architecture.windows
    cache = feed(model, None, CONTEXT[:66])
    cache = cache.followed_by(feed(model, cache, CONTEXT[66:]), windows)
    keep = random_masks(model, len(CONTEXT), 0)
    cache = cache.replacing({number: cache.layers[number].masked(mask) for number, mask in keep.items()})
    cache = cache.followed_by(feed(model, cache, LATER), windows)
    held = state_bytes(cache.state) + sum(pairs.keys.nbytes + pairs.values.nbytes for pairs in cache.layers)
    assert held == model.architecture.cache_bytes(cache.position, 4)
    [sequence] = finish(model, [Sequence(SharedCache([cache]), 0, question, 4)])
    logits = naive.masked_logits(CONTEXT + LATER + question + sequence.tokens[:-1], keep)
    assert_follows(sequence, logits[-len(sequence.tokens) :])
    assert not sequence.state


def test_eviction_while_decoding_equals_a_moving_mask(kind, monkeypatch):
    monkeypatch.setattr(forcing, "CHUNK", 5)
    (lab, naive), architecture = kind, kind[0].model.architecture
    spec = "decoding_streaming_llm press.compression_interval=3 press.target_size=12"
    sequences = finish(lab.model, [pressed(lab, spec, CONTEXT, LATER[:length], 8) for length in (2, 4)])
    readers = [n for n, layer in enumerate(architecture.layers) if layer.kind != "recurrent" and not layer.window]
    for sequence in sequences:
        fed = CONTEXT + sequence.question + sequence.tokens[:-1]
        hidden = torch.zeros(architecture.heads, len(fed), len(fed), dtype=torch.bool)
        for end in range(len(CONTEXT + sequence.question) + 2, len(fed), 3):
            hidden[:, end:, 4 : end - 8] = True
        assert hidden.any()
        assert_follows(sequence, naive.logits(fed, dict.fromkeys(readers, hidden))[-len(sequence.tokens) :])


def test_scorers_and_replays_see_the_stock_weights_and_gradients(kind):
    (lab, naive), n = kind, len(CONTEXT)
    context, layers = prefilled(lab.model)
    decoder, numbers = naive.network.get_decoder(), lab.model.architecture.compressible
    outputs, last = {}, []
    hooks = [decoder.norm.register_forward_pre_hook(lambda _, given: last.append(given[0]))]
    for number in numbers:
        note = lambda module, _, output: outputs.update({module.layer_idx: output})  # noqa: E731
        hooks.append(naive.layers[number].self_attn.register_forward_hook(note))
    with torch.enable_grad():
        naive.network(torch.tensor([CONTEXT + LATER]), use_cache=False)
        gradients = torch.autograd.grad(last[0][:, n:].square().sum(), [outputs[number][0] for number in numbers])
    for hook in hooks:
        hook.remove()

    seen = {}

    def read(layer, qkv):
        seen[layer.number] = weights = torch.zeros(*qkv.queries.shape[1:4], n, device=lab.model.device)

        def visit(tile, factor):
            weights[tile.heads, :, tile.rows] = tile.weights * factor[..., None]

        return attend_with_focus(layer, qkv, range(n), 0, visit)

    replay(context, LATER, read)
    sensitivities = replay_with_gradients(context, LATER)
    for layer, gradient in zip(layers, gradients, strict=True):
        stock = outputs[layer.number][1][0].detach().unflatten(0, layer.queries.shape[:2]).to(lab.model.device)
        close = {"atol": 1e-3, "rtol": 1e-3}
        torch.testing.assert_close(layer.attention(5), stock[..., n - 5 : n, :n], **close)
        torch.testing.assert_close(layer.received_attention(), stock[..., :n, :n].sum(2).mean(1), **close)
        second = replace(layer, heads=slice(1, 2), keys=layer.keys[1:], queries=layer.queries[1:])
        torch.testing.assert_close(second.attention(1), stock[1:, :, n - 1 : n, :n], **close)
        torch.testing.assert_close(seen[layer.number], stock[..., n:, :n], **close)
        torch.testing.assert_close(
            sensitivities[layer.number][1].cpu(), gradient[0, n:].norm(dim=-1), atol=0, rtol=1e-2
        )


def test_restorekv_is_refused_by_name_where_layers_read_token_ids(tmp_path):
    model_type, changes = FAMILIES["gemma4, shared layers"]
    with pytest.raises(MeaninglessCell, match="RestoreKV feeds embeddings"):
        Lab(save_model(tmp_path, model_type, **changes)).cell("restorekv")
