"""Learn what a network's attention layers do from one pass, and refuse what kvexp's attention would leave out."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvexp.errors import KvexpError
from kvexp.models import seam
from kvexp.models.architecture import Architecture, LayerSpec, refusal
from kvexp.models.rope import Rope, UnknownRope

_UNDERSTOOD = {"scaling", "sliding_window", "softcap", "s_aux", "position_ids", "is_causal"}


class Observed(NamedTuple):
    architecture: Architecture  # with its scales
    modules: dict[int, str]  # the names in the decoder of its attention modules
    ropes: dict[int, Rope]  # of the compressible layers
    sinks: dict[int, Tensor]  # [head, group]
    devices: dict[int, torch.device]  # of the attention layers


def observe(decoder: Any, architecture: Architecture) -> Observed:
    """One token, alone at two positions. Only its keys differ between them, by exactly each layer's rotation."""
    refuse = partial(refusal, architecture.name, architecture.model_type)
    embeddings = decoder.get_input_embeddings().weight
    step = min(29, architecture.max_tokens - 1)
    positions = torch.tensor([[0], [step]], device=embeddings.device)
    calls: list[seam.Call] = []

    def attend(call: seam.Call) -> Tensor:
        calls.append(call)
        return call.value.repeat_interleave(call.query.shape[1] // call.value.shape[1], 1)

    seam.run(
        decoder, torch.full_like(positions, len(embeddings) // 2), positions, attend, seam.States([{}, {}], [1, 1])
    )
    numbers = [call.number for call in calls]
    if numbers != [number for number, layer in enumerate(architecture.layers) if layer.kind != "recurrent"]:
        raise refuse("its layers do not each call transformers' attention function once")

    layers, by_number = list(architecture.layers), dict(zip(numbers, calls, strict=True))
    for number, call in by_number.items():
        layers[number] = _confirmed(layers[number], call, architecture.max_tokens, refuse)
        source = layers[number].source
        if source is not None and not torch.equal(call.key.cpu(), by_number[source].key.cpu()):
            raise refuse(f"layer {number} does not read the pairs of layer {source}")
    if len({layers[number] for number in architecture.compressible}) > 1:
        raise refuse("its full-attention layers differ in scale")
    names = {module: name for name, module in decoder.named_modules()}
    known = list(seam.ropes(decoder))
    return Observed(
        replace(architecture, layers=tuple(layers)),
        {number: names[call.module] for number, call in by_number.items()},
        {number: _rotation(by_number[number].key, step, known) for number in architecture.compressible},
        {
            number: call.options["s_aux"].detach().float().view(call.key.shape[1], -1)
            for number, call in by_number.items()
            if call.options.get("s_aux") is not None
        },
        {number: call.query.device for number, call in by_number.items()},
    )


def _confirmed(layer: LayerSpec, call: seam.Call, max_tokens: int, refuse: Callable[[str], KvexpError]) -> LayerSpec:
    options = call.options
    for name, value in options.items():
        if name not in _UNDERSTOOD and (isinstance(value, Tensor) or value):
            raise refuse(f"layer {call.number} gives its attention the argument '{name}'")
    if False in (options.get("is_causal"), getattr(call.module, "is_causal", True)):
        raise refuse("it attends in both directions")
    window = options.get("sliding_window")
    seen = replace(
        layer,
        window=window if window is not None and window < max_tokens else None,
        heads=call.key.shape[1],
        group=call.query.shape[1] // call.key.shape[1],
        head_dim=call.key.shape[-1],
        softcap=options.get("softcap"),
    )
    for name, value in vars(seen).items():
        if value != getattr(layer, name):
            raise refuse(f"layer {call.number} has {name}={value}, where its configuration says {getattr(layer, name)}")
    if call.value.shape != call.key.shape:
        raise refuse("its values are not the size of its keys")
    return replace(layer, scale=float(options.get("scaling") or layer.head_dim**-0.5))


def _rotation(keys: Tensor, step: int, known: list[Rope]) -> Rope:
    """The one that turns `keys[0]` into `keys[1]`."""
    fitting = [rope for rope in known if 2 * len(rope.frequencies) <= keys.shape[-1]]
    still = Rope(torch.zeros(len(fitting[0].frequencies) if fitting else 0, device=keys.device), 1.0)
    candidates = [*fitting, *(replace(rope, interleaved=True) for rope in fitting), still]
    steps = torch.tensor([step], device=keys.device)
    errors = (
        torch.stack([(rope.shift(keys[0], steps) - keys[1]).norm() for rope in candidates]) / keys[1].float().norm()
    )
    if errors.min() > max(1e-3, 4 * torch.finfo(keys.dtype).eps):
        return UnknownRope(still.frequencies[:0], 1.0)
    return candidates[int(errors.nan_to_num().argmin())]
