"""Tiny random models, saved in the published layout, with a tokenizer that needs no download."""

import zlib
from copy import deepcopy

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

SPECIAL = ["<|end|>", "<|user|>", "<|assistant|>"]
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}System: {{ m.content }}\n"
    "{% else %}<|{{ m.role }}|>\n{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
SHAPE = {
    "vocab_size": 256 + len(SPECIAL),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 4096,
    "eos_token_id": 0,
    "bos_token_id": None,
    "pad_token_id": None,
    "initializer_range": 0.25,  # large enough that attention is far from uniform
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_VISION |= {"image_size": 8, "patch_size": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
MULTIMODAL = {
    "gemma3": ("gemma3_text", {"vision_config": _VISION, "mm_tokens_per_image": 1, "eos_token_id": 0}),
    "gemma4": ("gemma4_text", {}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": QWEN_VISION}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": QWEN_VISION}),
    "mistral3": ("ministral3", {"vision_config": _VISION | {"model_type": "pixtral"}}),
}


def byte_tokenizer(characters="", size=0):
    """One token for each byte, and for each of `characters`. Up to `size` come tokens that only a model can write."""
    vocabulary = {token: i for i, token in enumerate([*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    vocabulary |= {f"<{i}>": i for i in range(len(vocabulary), size)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(list(characters))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=SPECIAL[0], chat_template=TEMPLATE)


def drawn(seed, name, shape, scale=1.0):
    """Normal numbers that no library upgrade changes, so that recorded results stay valid."""
    state = np.random.RandomState(zlib.crc32(f"{seed} {name}".encode()))
    return torch.from_numpy(state.standard_normal(tuple(shape)) * scale).float()


def tiny_config(model_type, **changes):
    if model_type not in MULTIMODAL:
        return AutoConfig.for_model(model_type, **SHAPE | changes)
    text_type, others = MULTIMODAL[model_type]
    return AutoConfig.for_model(model_type, text_config=SHAPE | changes | {"model_type": text_type}, **deepcopy(others))


def auto_class(config):
    return AutoModelForImageTextToText if config.model_type in MULTIMODAL else AutoModelForCausalLM


def random_network(config, seed=0):
    network = auto_class(config).from_config(config).eval()
    for name, weight in network.named_parameters():
        if "norm" in name or name.endswith("bias"):  # left at 1 and 0, forgetting them would go unseen
            weight.data += drawn(seed, name, weight.shape, 0.3)
        else:
            weight.data = drawn(seed, name, weight.shape, config.get_text_config().initializer_range)
    return network


def save_model(folder, model_type="llama", seed=0, config=None, characters="", **changes):
    changes["vocab_size"] = SHAPE["vocab_size"] + len(characters)
    random_network(config or tiny_config(model_type, **changes), seed).save_pretrained(folder)
    byte_tokenizer(characters).save_pretrained(folder)
    return folder
