"""The seam to transformers: the stock network runs, and kvexp supplies its attention and owns the cache."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvexp.models.architecture import Architecture
from kvexp.models.linear import pack_linears, reuse_freed_memory
from kvexp.models.rope import Rope


class QKV(NamedTuple):
    """One layer's attention inputs, after QK-norm and RoPE."""

    number: int
    queries: Tensor  # [sequence, head, group, token, channel]
    keys: Tensor  # [sequence, head, token, channel]
    values: Tensor
    hidden: Tensor  # [sequence, token, width], the attention block's input
    sinks: Tensor | None = None  # [head, group]: logits that join the softmax, and have no value

    def __getitem__(self, index: Any) -> Any:  # until no caller slices a QKV
        return tuple(self)[:5][index]


# Returns the attention output, shaped as the queries, or None to end the pass there.
Attention = Callable[[QKV], Tensor | None]


@dataclass
class _Pass:
    attention: Attention
    hidden: Any = None


class _EndOfPass(Exception):
    pass


def _note_hidden(module: nn.Module, args: tuple, kwargs: dict) -> None:
    kwargs["kvexp"].hidden = kwargs["hidden_states"]


def _seam(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, kvexp: _Pass, **_: Any) -> Any:
    queries = query.unflatten(1, (key.shape[1], -1))
    output = kvexp.attention(QKV(module.layer_idx, queries, key, value, kvexp.hidden))
    if output is None:
        raise _EndOfPass
    return output.flatten(1, 2).transpose(1, 2), None


class Model:
    """Takes over a transformers causal language model, which is of no use on its own afterwards."""

    def __init__(self, network: Any, architecture: Architecture) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register("kvexp", _seam)
        self.architecture = architecture
        self.network = network.eval().requires_grad_(False)
        self.decoder = network.get_decoder()
        self.decoder.config._attn_implementation = "kvexp"
        embeddings = self.decoder.embed_tokens.weight
        self.device, self.dtype = embeddings.device, embeddings.dtype
        ends = network.generation_config.eos_token_id
        self.end_tokens = frozenset([] if ends is None else [ends] if isinstance(ends, int) else ends)
        self.forward_passes = 0
        self._long = False
        self._loaded: dict[Any, Any] = {}
        self._ropes = self._read_ropes()
        for layer in self.decoder.layers:
            layer.self_attn.register_forward_pre_hook(_note_hidden, with_kwargs=True)
        pack_linears(network)
        if self.device.type == "cpu":
            reuse_freed_memory()

    def run(self, inputs: Tensor, positions: Tensor, attention: Attention, *, long: bool = False) -> Tensor | None:
        """Final hidden states for token ids `[sequence, token]` or embeddings `[sequence, token, width]`."""
        self.forward_passes += 1
        if self.architecture.long_after is not None:
            self.decoder.rotary_emb.inv_freq = self.rope(long or self._long).frequencies
        given = {"inputs_embeds" if inputs.is_floating_point() else "input_ids": inputs}
        with suppress(_EndOfPass):
            return self.decoder(**given, position_ids=positions, use_cache=False, kvexp=_Pass(attention))[0]
        return None

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.network.lm_head(hidden)
        # The multimodal Gemma 3 keeps the field in its text configuration, and does not apply it.
        cap = getattr(self.network.config, "final_logit_softcapping", None)
        return (logits if cap is None else torch.tanh(logits / cap) * cap).float()

    def synchronize(self) -> None:
        """Wait for the device, before reading a clock."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def rope(self, long: bool = False) -> Rope:
        """The rotation of the compressible layers."""
        return self._ropes[long or self._long]

    def rotation(self, number: int) -> Rope:
        """Of a compressible layer."""
        return self._ropes[self._long]

    def for_length(self, n_tokens: int) -> "Model":
        """The model to run a sequence of this length on, from its prefill to its last token."""
        if not self.architecture.is_long(n_tokens) or self._long:
            return self

        def twin() -> Model:
            long = copy.copy(self)
            long._long, long._loaded = True, {}
            return long

        return self.loaded("long", twin)

    def output_weight(self, number: int) -> Tensor:
        """`[head, group, width, channel]`: the block of the output projection that each query head feeds."""
        shape = self.architecture
        weight = self.decoder.layers[number].self_attn.o_proj.weight
        return weight.unflatten(1, (shape.heads, shape.group, shape.head_dim)).permute(1, 2, 0, 3)

    def loaded(self, key: Any, load: Callable[[], Any]) -> Any:
        """`load()`, once for the life of this model: for a press's checkpoint, or values derived from weights."""
        if key not in self._loaded:
            self._loaded[key] = load()
        return self._loaded[key]

    def fork(self) -> "Model":
        """A model with modules of its own over the same weights, which an adapter can alter without harm."""
        packed = (module.packed for module in self.network.modules() if hasattr(module, "packed"))
        shared = {id(tensor): tensor for tensor in chain(self.network.parameters(), self.network.buffers(), packed)}
        twin = copy.copy(self)
        twin.network = copy.deepcopy(self.network, shared)
        twin.decoder = twin.network.get_decoder()
        return twin

    def _read_ropes(self) -> list[Rope]:
        rotary = self.decoder.rotary_emb
        prefix = "full_attention_" if hasattr(rotary, "full_attention_inv_freq") else ""
        if not self.architecture.compressible and isinstance(rotary.rope_type, dict):
            prefix = "sliding_attention_"
        gain = float(getattr(rotary, f"{prefix}attention_scaling"))
        ropes = [Rope(getattr(rotary, f"{prefix}inv_freq").float().clone(), gain)]
        if self.architecture.long_after is not None:
            # Stock LongRoPE chooses by the largest position in a pass, which would tie a row to its batch.
            beyond = torch.tensor([[self.architecture.long_after]], device=self.device)
            rotary(beyond.to(self.dtype), beyond)
            ropes.append(Rope(rotary.inv_freq.float().clone(), gain))
            rotary.rope_type = "default"
        return ropes
