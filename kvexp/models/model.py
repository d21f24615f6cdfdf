"""A loaded model: the stock network runs, and kvexp supplies its attention and owns the cache."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvexp.models import seam
from kvexp.models.architecture import Architecture
from kvexp.models.heap import reuse_freed_memory
from kvexp.models.linear import pack_linears
from kvexp.models.probe import observe
from kvexp.models.rope import Rope
from kvexp.models.seam import States


class QKV(NamedTuple):
    """One layer's attention inputs, after QK-norm and RoPE. A shared layer's pairs are its source's."""

    number: int
    queries: Tensor  # [sequence, head, group, token, channel]
    keys: Tensor  # [sequence, head, token, channel]
    values: Tensor
    hidden: Tensor  # [sequence, token, width], the attention block's input
    sinks: Tensor | None = None  # [head, group]: logits that join the softmax, and have no value


# Returns the attention output, shaped as the queries, or None to end the pass there.
Attention = Callable[[QKV], Tensor | None]


class Model:
    """Takes over a transformers causal language model, which is of no use on its own afterwards."""

    def __init__(self, network: Any, architecture: Architecture, end_tokens: Iterable[int] = ()) -> None:
        self.network = network.eval().requires_grad_(False)
        self.decoder = network.get_decoder()
        embeddings = self.decoder.get_input_embeddings().weight
        self.device, self.dtype = embeddings.device, embeddings.dtype
        ends = network.generation_config.eos_token_id
        self.end_tokens = frozenset([] if ends is None else [ends] if isinstance(ends, int) else ends) | {*end_tokens}
        self.forward_passes = 0
        self._loaded: dict[Any, Any] = {}
        self._is_long, long_after = False, architecture.long_after
        self._frequencies = [] if long_after is None else seam.freeze_long_rope(self.decoder, long_after)
        seam.attach(network, architecture.recurrent)
        self.architecture, self._modules, self._ropes, self._sinks, self.devices = observe(self.decoder, architecture)
        for number in self._modules:
            seam.note_inputs(self.attention_module(number))
        pack_linears(network)
        if self.device.type == "cpu":
            reuse_freed_memory()

    def run(self, inputs: Tensor, positions: Tensor, attention: Attention, states: States) -> Tensor | None:
        """Final hidden states for token ids `[sequence, token]` or embeddings `[sequence, token, width]`."""

        def attend(call: seam.Call) -> Tensor | None:
            queries = call.query.unflatten(1, (call.key.shape[1], -1))
            output = attention(QKV(call.number, queries, call.key, call.value, call.hidden, self.sinks(call.number)))
            return None if output is None else output.flatten(1, 2)

        self.forward_passes += 1
        if self._frequencies:
            seam.set_frequencies(self.decoder, self._frequencies[self._is_long])
        return seam.run(self.decoder, inputs, positions, attend, states)

    def logits(self, hidden: Tensor) -> Tensor:
        return seam.logits(self.network, hidden).float()

    def synchronize(self) -> None:
        """Wait for the device, before reading a clock."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def rotation(self, number: int) -> Rope:
        """Of a compressible layer."""
        return self._ropes[number]

    def for_length(self, n_tokens: int) -> "Model":
        """The model to run a sequence of this length on, from its prefill to its last token."""
        if (is_long := self.architecture.is_long(n_tokens)) == self._is_long:
            return self

        def twin() -> Model:
            other, frequencies = copy.copy(self), self._frequencies[is_long]
            other._is_long, other._loaded = is_long, {}
            other._ropes = {number: replace(rope, frequencies=frequencies) for number, rope in self._ropes.items()}
            return other

        return self.loaded("LongRoPE", twin)

    def sinks(self, number: int) -> Tensor | None:
        return self._sinks.get(number)

    def attention_module(self, number: int) -> Any:
        return self.decoder.get_submodule(self._modules[number])

    def output_weight(self, number: int) -> Tensor:
        """`[head, group, width, channel]`: the block of the output projection that each query head feeds."""
        layer, projection = self.architecture.layers[number], seam.output_projection(self.attention_module(number))
        if isinstance(projection, nn.Linear) and type(projection).__module__.startswith(("torch.nn.", "kvexp.")):
            weight = projection.weight
        else:  # quantised or adapted: its `weight` is not what it multiplies by
            size = layer.heads * layer.group * layer.head_dim
            device = next(projection.parameters(), self).device
            outputs = projection(torch.eye(size + 1, size, device=device, dtype=self.dtype))
            weight = (outputs[:-1] - outputs[-1]).T  # the last row is the bias
        return weight.unflatten(1, (layer.heads, layer.group, layer.head_dim)).permute(1, 2, 0, 3)

    def loaded(self, key: Any, load: Callable[[], Any]) -> Any:
        """`load()`, once for the life of this model: for a press's checkpoint, or values derived from weights."""
        if key not in self._loaded:
            self._loaded[key] = load()
        return self._loaded[key]

    def fork(self) -> "Model":
        """A model with modules of its own over the same weights, which an adapter can alter without harm."""
        twin = copy.copy(self)
        twin.network, twin._loaded = seam.fork(self.network), {}
        twin.decoder = twin.network.get_decoder()
        return twin
