"""What kvexp needs to know of a model, read from its configuration before any weight is loaded."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

from kvexp.errors import KvexpError

# The families that `tests/models/test_families.py` holds against the stock model. Others rely on the load-time check.
FAMILIES = (
    *("gemma2", "gemma3", "gemma3_text", "gemma4", "gemma4_text", "gpt_oss", "granite", "granitemoehybrid", "llama"),
    *("ministral", "ministral3", "mistral", "mistral3", "olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
    *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"),
)
_DELTA_NETS = ("qwen3_5_moe_text", "qwen3_5_text", "qwen3_next")


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    kind: Literal["full", "sliding", "recurrent", "shared"]
    window: int | None = None  # None where it attends to everything; a shared layer has its source's
    heads: int = 0  # KV heads
    group: int = 0  # query heads per KV head
    head_dim: int = 0
    scale: float = 0.0  # of the logits. Only a loaded model's architecture has it
    softcap: float | None = None
    source: int | None = None  # the layer whose pairs a shared one reads
    state: tuple[int, int] = (0, 0)  # a recurrent layer's elements: its convolution's inputs, and its float32 memory

    def cache_bytes(self, n_tokens: int, itemsize: int) -> int:
        if self.kind == "recurrent":
            return self.state[0] * itemsize + self.state[1] * 4
        held = 0 if self.kind == "shared" else n_tokens if self.window is None else min(n_tokens, self.window - 1)
        return 2 * self.heads * held * self.head_dim * itemsize


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str  # Hub id or folder, as the user gave it
    layers: tuple[LayerSpec, ...]
    width: int
    max_tokens: int
    long_after: int | None  # LongRoPE changes its frequencies for sequences longer than this
    model_type: str
    needs_token_ids: bool  # every layer embeds them anew, so no other embeddings can be fed

    @cached_property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(layer.window for layer in self.layers)

    @cached_property
    def compressible(self) -> tuple[int, ...]:
        """The layers that presses act on. The others stay whole, outside the budget."""
        return tuple(number for number, layer in enumerate(self.layers) if layer.kind == "full")

    @cached_property
    def recurrent(self) -> tuple[int, ...]:
        return tuple(number for number, layer in enumerate(self.layers) if layer.kind == "recurrent")

    @property
    def is_listed(self) -> bool:
        return self.model_type in FAMILIES

    @cached_property
    def _typical(self) -> LayerSpec:
        """The compressible layers are all alike."""
        return self.layers[self.compressible[0] if self.compressible else 0]

    @property
    def heads(self) -> int:
        return self._typical.heads

    @property
    def group(self) -> int:
        return self._typical.group

    @property
    def head_dim(self) -> int:
        return self._typical.head_dim

    @property
    def scale(self) -> float:
        return self._typical.scale

    @property
    def softcap(self) -> float | None:
        return self._typical.softcap

    def cache_bytes(self, n_tokens: int, itemsize: int, layers: Iterable[int] | None = None) -> int:
        """Of one sequence's uncompressed cache, in all layers or in some."""
        chosen = self.layers if layers is None else (self.layers[number] for number in layers)
        return sum(layer.cache_bytes(n_tokens, itemsize) for layer in chosen)

    def is_long(self, n_tokens: int) -> bool:
        return self.long_after is not None and n_tokens > self.long_after


def refusal(name: str, model_type: str | None, reason: str) -> KvexpError:
    return KvexpError(f"model {name} has the architecture '{model_type}', which kvexp does not handle: {reason}")


def describe(name: str, full_config: Any) -> Architecture:
    """`seam.observe` holds this against what the network does, once it has loaded."""
    config = full_config.get_text_config()
    refuse = partial(refusal, name, full_config.model_type)
    if config.is_encoder_decoder or getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise refuse("it attends in both directions")
    if getattr(config, "kv_lora_rank", None):
        raise refuse("its attention is latent, so it caches no pairs for each head")
    for field in ("num_hidden_layers", "num_attention_heads", "hidden_size", "max_position_embeddings"):
        if not isinstance(getattr(config, field, None), int):
            raise refuse(f"its configuration has no {field}")

    ropes = getattr(config, "rope_parameters", None) or {}
    rope = ropes.get("full_attention") or ropes
    kinds = {each.get("rope_type") for each in (ropes, *ropes.values()) if isinstance(each, dict)}
    if "dynamic" in kinds:
        raise refuse("it uses dynamic RoPE, under which a row's result would depend on its batch")
    if "longrope" in kinds and (rope is not ropes or full_config.model_type not in FAMILIES):
        raise refuse("no short check can show how it applies LongRoPE")
    max_tokens = config.max_position_embeddings
    original = rope.get("original_max_position_embeddings")
    if rope.get("rope_type") == "yarn" and original and rope.get("factor"):
        max_tokens = max(max_tokens, int(original * rope["factor"]))

    layers = tuple(_layers(config, max_tokens, refuse))
    if all(layer.kind == "recurrent" for layer in layers):
        raise refuse("it has no attention layers")
    if len({layer for layer in layers if layer.kind == "full"}) > 1:
        raise refuse("its full-attention layers differ in shape")
    return Architecture(
        name=name,
        layers=layers,
        width=config.hidden_size,
        max_tokens=max_tokens,
        long_after=original if "longrope" in kinds else None,
        model_type=full_config.model_type,
        needs_token_ids=bool(getattr(config, "hidden_size_per_layer_input", 0)),
    )


def _layers(config: Any, max_tokens: int, refuse: Callable[[str], KvexpError]) -> Iterator[LayerSpec]:
    slides = getattr(config, "sliding_window", None) and config.model_type != "llama"  # Llama ignores the field
    usual = "chunked" if getattr(config, "attention_chunk_size", None) else "sliding" if slides else "full"
    types = getattr(config, "layer_types", None) or [f"{usual}_attention"] * config.num_hidden_layers
    n_own = len(types) - getattr(config, "num_kv_shared_layers", 0)
    for number, layer_type in enumerate(types):
        own = config.per_layer_config[number] if config.is_heterogeneous else config
        if layer_type == "linear_attention" and config.model_type in _DELTA_NETS:
            values = own.linear_num_value_heads * own.linear_value_head_dim
            channels = 2 * own.linear_num_key_heads * own.linear_key_head_dim + values
            state = channels * (own.linear_conv_kernel_dim - 1), values * own.linear_key_head_dim
            yield LayerSpec(kind="recurrent", state=state)
            continue
        if layer_type not in ("full_attention", "sliding_attention"):
            raise refuse(f"layer {number} is of the type {layer_type}")
        window = own.sliding_window if layer_type == "sliding_attention" else None
        window = window if window is not None and window < max_tokens else None
        source = max(n for n in range(n_own) if types[n] == layer_type) if number >= n_own else None
        heads = getattr(own, "num_key_value_heads", None) or own.num_attention_heads
        yield LayerSpec(
            kind="shared" if source is not None else "full" if window is None else "sliding",
            window=window,
            heads=heads,
            group=own.num_attention_heads // heads,
            head_dim=getattr(own, "head_dim", None) or own.hidden_size // own.num_attention_heads,
            # Gemma 3 has the field too, but its attention ignores it.
            softcap=None if config.model_type == "gemma3_text" else getattr(own, "attn_logit_softcapping", None),
            source=source,
        )
