"""Every model family against the stock implementation, uncompressed and under real masks."""

import json

import pytest
import torch

from kvexp.config import ModelSettings
from kvexp.engine.prefill import ContextTokens, prefill
from kvexp.errors import KvexpError
from kvexp.models.seam import States
from kvexp.models.source import Source
from tests.support.models import save_model
from tests.support.naive import Naive
from tests.support.runs import Lab, make_row, mask_of, text

MIXED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
GEMMA = MIXED | {"query_pre_attn_scalar": 5}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **parameters}}


GRANITE = {"attention_multiplier": 0.2, "logits_scaling": 0.7, "embedding_multiplier": 3.0, "residual_multiplier": 0.6}
GRANITE_4 = {"layer_types": ["attention"] * 3, "position_embedding_type": "rope", "num_local_experts": 0}
GRANITE_4 |= {"shared_intermediate_size": 48, "mamba_n_heads": 4}
MINISTRAL_3 = rope("yarn", factor=128.0, original_max_position_embeddings=32, llama_4_scaling_beta=0.3)
GEMMA_4 = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
GEMMA_4 |= {"global_head_dim": 16, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 5.0, "pad_token_id": 0}
SHARING = {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 259}
HYBRID = {"layer_types": ["linear_attention", "full_attention", "full_attention", "linear_attention"], "head_dim": 16}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 6, "linear_value_head_dim": 4}
HYBRID |= {"num_hidden_layers": 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
FAMILIES = {
    "llama": ("llama", {}),
    "llama, as many KV heads as query heads": ("llama", {"num_key_value_heads": 4}),
    "llama3 scaling": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2, some layers sliding": ("qwen2", MIXED | {"use_sliding_window": True}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3 yarn": ("qwen3", rope("yarn", factor=4.0, original_max_position_embeddings=1024)),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    "phi3, partial rotary": ("phi3", rope("default", partial_rotary_factor=0.5)),
    "phi3 longrope": (
        "phi3",
        rope("longrope", short_factor=[1.0, 1.1, 1.2, 1.3], long_factor=[1.0, 2.0, 4.0, 8.0])
        | {"original_max_position_embeddings": 64},
    ),
    "gemma2, soft-capped": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma3, multimodal": ("gemma3", GEMMA),
    "granite": ("granite", GRANITE),
    "granite 4": ("granitemoehybrid", GRANITE | GRANITE_4),
    "ministral": ("ministral", MIXED),
    "ministral3": ("ministral3", MINISTRAL_3),
    "ministral3, multimodal": ("mistral3", MINISTRAL_3),
    "olmo3": ("olmo3", MIXED),
    "gpt_oss": ("gpt_oss", MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2} | rope("default")),
    "gemma4, shared layers": ("gemma4_text", GEMMA_4 | SHARING),
    "gemma4, multimodal": ("gemma4", GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "qwen3_5": ("qwen3_5", HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe", HYBRID | EXPERTS),
    "qwen3_next": ("qwen3_next", HYBRID | EXPERTS | {"layer_types": ["linear_attention", "full_attention"] * 2}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0, 1]}),
}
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
    for spec, results in zip(specs, lab.grid(specs, ROWS), strict=True):
        for row, result in zip(ROWS, results, strict=True):
            assert len(result.kept_per_head) == len(lab.model.architecture.compressible)
            assert_equals_naive(lab, naive, spec, row, result)
    alone = lab.one(specs[1], ROWS[1])  # with one cell, the evicted pairs are really gone
    assert_equals_naive(lab, naive, specs[1], ROWS[1], alone)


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
    model, positions, keys = family[0].model, torch.tensor([0, 9, 50]), {}

    def attention(qkv):
        keys[qkv.number] = qkv.keys[:, :, 0].transpose(0, 1)
        return torch.ones_like(qkv.queries)

    model.run(torch.full((3, 1), 7), positions[:, None], attention, States([{}] * 3, [1] * 3))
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
