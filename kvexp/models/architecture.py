"""What kvexp needs to know of a model, read from its configuration before any weight is loaded."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from kvexp.errors import KvexpError

# A family belongs here once `tests/models/test_families.py` shows that it gives the stock model's logits.
FAMILIES = ("gemma2", "gemma3", "gemma3_text", "llama", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe")
# These apply `sliding_window` to every layer, whatever `layer_types` says.
_UNIFORM_WINDOW = ("mistral", "phi3", "qwen3_moe")


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    kind: Literal["full", "sliding", "recurrent", "shared"]
    window: int | None = None  # None where it attends to everything; a shared layer has its source's
    heads: int = 0  # KV heads
    group: int = 0  # query heads per KV head
    head_dim: int = 0
    scale: float = math.nan  # of the logits; known once the model has loaded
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

    @cached_property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(layer.window for layer in self.layers)

    @cached_property
    def compressible(self) -> tuple[int, ...]:
        """The layers that presses act on. The others stay whole, outside the budget."""
        return tuple(number for number, layer in enumerate(self.layers) if layer.kind == "full")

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


def check_family(name: str, model_type: str | None) -> None:
    if model_type not in FAMILIES:
        raise KvexpError(
            f"model {name} has the architecture '{model_type}', which kvexp does not handle. "
            f"It handles {', '.join(FAMILIES)}"
        )


def describe(name: str, full_config: Any) -> Architecture:
    check_family(name, full_config.model_type)
    config = full_config.get_text_config()
    rope = config.rope_parameters.get("full_attention") or config.rope_parameters
    if rope.get("rope_type") == "dynamic":
        raise KvexpError(f"model {name} uses dynamic RoPE, under which a row's result would depend on its batch")
    if getattr(config, "use_bidirectional_attention", False):
        raise KvexpError(f"model {name} attends in both directions, so it has no KV cache")

    max_tokens = config.max_position_embeddings
    original = rope.get("original_max_position_embeddings")
    if rope.get("rope_type") == "yarn" and original and rope.get("factor"):
        max_tokens = max(max_tokens, int(original * rope["factor"]))
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    layers = tuple(
        LayerSpec(
            kind="full" if window is None else "sliding",
            window=window,
            heads=config.num_key_value_heads,
            group=config.num_attention_heads // config.num_key_value_heads,
            head_dim=head_dim,
            scale=getattr(config, "query_pre_attn_scalar", head_dim) ** -0.5,
            # Gemma 3 has the field too, but its attention ignores it.
            softcap=config.attn_logit_softcapping if config.model_type == "gemma2" else None,
        )
        for window in _windows(config, max_tokens)
    )
    long_after = original if rope.get("rope_type") == "longrope" else None
    return Architecture(
        name=name, layers=layers, width=config.hidden_size, max_tokens=max_tokens, long_after=long_after
    )


def _windows(config: Any, max_tokens: int) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None)
    if window is None or window >= max_tokens or config.model_type == "llama":
        return (None,) * config.num_hidden_layers
    if config.model_type in _UNIFORM_WINDOW:
        return (window,) * config.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else None for kind in config.layer_types)
