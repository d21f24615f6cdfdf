"""Every model family against the stock implementation, uncompressed and under real masks."""

import json
import pickle

import pytest
import torch

from kvexp.config import ModelSettings
from kvexp.engine.check import load_checked
from kvexp.engine.prefill import ContextTokens, prefill
from kvexp.errors import KvexpError
from kvexp.models import architecture
from kvexp.models.seam import States
from kvexp.models.source import Source
from tests.support.families import FAMILIES, rope
from tests.support.models import MULTIMODAL, save_model
from tests.support.naive import Naive
from tests.support.runs import Lab, assert_same, make_row, mask_of, text

# One within the sliding window and LongRoPE's short range, two beyond; the longest takes the tiled kernel.
ROWS = [make_row("A b."), make_row(text(70, 1), "What is kept?", 1, 16), make_row(text(260, 2), "Why?", 2, 3)]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    model_type, changes = FAMILIES[request.param]
    folder = save_model(tmp_path_factory.mktemp("family"), model_type, **changes)
    return Lab(folder), Naive(folder)


def assert_equals_naive(lab, naive, spec, row, result):
    keep = dict(zip(lab.model.architecture.compressible, mask_of(result), strict=True))
    tokens, logprobs = naive.answer(lab.prompt(spec, row), keep)
    assert result.prediction == lab.source.prompter.decode(tokens)
    assert result.generated_tokens == len(tokens)
    assert result.first_token_logprobs == pytest.approx(
        {i: float(logprobs[i]) for i in logprobs.topk(5)[1].tolist()}, abs=1e-3
    )


def test_ratio_0_is_the_stock_generate(family):
    lab, naive = family
    for row, result in zip(ROWS, lab.grid(["snapkv ratio=0"], ROWS)[0], strict=True):
        prompt = lab.prompt("no_press", row)
        tokens = torch.tensor([[*prompt.context.tokens, *prompt.question]])
        stock = naive.network.generate(
            tokens, max_new_tokens=row.max_new_tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        assert result.prediction == lab.source.prompter.decode(stock.sequences[0, tokens.shape[1] :].tolist())
        logprobs = stock.logits[0][0].log_softmax(-1)
        assert result.first_token_logprobs == pytest.approx(
            {i: float(logprobs[i]) for i in result.first_token_logprobs}, abs=1e-3
        )


def test_compressed_runs_equal_masked_attention(family):
    lab, naive = family
    specs = ["adakv_snapkv ratio=0.6 press.window_size=4", "kvzip ratio=0.8 press.chunk_size=40", "knorm ratio=1"]
    rows = [*ROWS, make_row(ROWS[1].context, "And who asks the next?", 3, 3)]  # on the same prefill
    grid = lab.grid(specs, rows)
    for spec, row in ((0, 1), (0, 3), (1, 0), (1, 2), (1, 3), (2, 0)):
        assert len(grid[spec][row].kept_per_head) == len(lab.model.architecture.compressible)
        assert_equals_naive(lab, naive, specs[spec], rows[row], grid[spec][row])
    assert_same(lab.one(specs[1], rows[3]), grid[1][3])  # with one cell, the evicted pairs are really gone


def test_the_load_time_check_passes(family):
    source = pickle.loads(pickle.dumps(family[0].source))  # as a worker gets it
    assert load_checked(source).architecture.is_listed


def test_every_listed_family_is_tested():
    tested = {model_type for model_type, _ in FAMILIES.values()}
    assert set(architecture.FAMILIES) == tested | {MULTIMODAL[name][0] for name in tested & MULTIMODAL.keys()}


def test_scorers_see_the_stock_attention_weights(family):
    """TOVA keeps what the last token attends to most, so QK-norm, scale and soft-capping all show in its mask."""
    lab, naive = family
    row = ROWS[1]
    tokens = torch.tensor([lab.prompt("tova", row).context.tokens])
    attending = [number for number, layer in enumerate(naive.layers) if hasattr(layer, "self_attn")]
    weights = dict(zip(attending, naive.network(tokens, output_attentions=True).attentions, strict=True))
    for number, keep in zip(lab.model.architecture.compressible, mask_of(lab.one("tova", row)), strict=True):
        best = weights[number][0, :, -1, :-1].mean(0).topk(keep[0].sum() - 1).indices
        assert keep[0].nonzero()[0].tolist() == [*sorted(best.tolist()), tokens.shape[1] - 1]


def test_unrotating_gives_the_same_vector_at_any_position(family):
    """Alone in its sequence, a token has the same keys before RoPE wherever it stands."""
    model, keys = family[0].model, {}
    positions = torch.tensor([0, 9, 50], device=model.device)

    def attention(qkv):
        keys[qkv.number] = qkv.keys[:, :, 0].transpose(0, 1)
        return torch.ones_like(qkv.queries)

    model.run(torch.full_like(positions, 7)[:, None], positions[:, None], attention, States([{}] * 3, [1] * 3))
    for layer in prefill(model, ContextTokens(tokens=(7,), texts=(), encode=list), lambda layer: None).layers:
        rope, rotated = layer.rope, keys[layer.number]
        plain = rope.undo(rotated, positions)
        torch.testing.assert_close(plain, plain[:, :1].expand_as(rotated), atol=1e-3, rtol=0)
        torch.testing.assert_close(rope.apply(plain, positions), rotated)
        torch.testing.assert_close(rope.shift(rotated[:, :1], positions[1:2]), rotated[:, 1:2], atol=1e-3, rtol=0)


def test_a_model_whose_layers_all_slide_runs_only_uncompressed(tmp_path):
    lab, naive = Lab(save_model(tmp_path, "mistral", sliding_window=12)), Naive(tmp_path)
    result = lab.one("no_press", ROWS[1])
    assert result.prediction == lab.source.prompter.decode(naive.answer(lab.prompt("no_press", ROWS[1]), {})[0])
    with pytest.raises(KvexpError, match=r"every layer .* has a sliding window"):
        lab.cell("snapkv")


@pytest.mark.parametrize("model_type", ["deepseek_v3", "llama4", "granitemoehybrid", "mamba", "t5", "remote_code"])
def test_other_architectures_are_refused_by_name_without_weights(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(KvexpError, match=f"architecture '{model_type}'"):
        Source(ModelSettings(name=str(tmp_path)), "cpu")


def test_dynamic_rope_is_refused(tiny_folder):
    with pytest.raises(KvexpError, match="dynamic RoPE"):
        Source(ModelSettings(name=str(tiny_folder), config=rope("dynamic", factor=2.0)), "cpu")


def test_missing_weights_are_refused_not_made_up(tiny_folder):
    with pytest.raises(KvexpError, match=r"lacks weights, such as model\.layers\.3"):
        Lab(tiny_folder, config={"num_hidden_layers": 4})
