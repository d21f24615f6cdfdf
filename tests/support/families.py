"""A tiny configuration for each family, with whatever is special in it switched on."""


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **parameters}}


MIXED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
GEMMA = MIXED | {"query_pre_attn_scalar": 5}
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
