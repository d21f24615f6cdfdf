"""All that kvexp knows of the insides of a transformers network. The load-time check notices when it is wrong."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvexp.errors import KvexpError
from kvexp.models.rope import Rope

# One sequence's recurrent layers, by number: the convolution's latest inputs, and the memory. Never changed in place.
State = dict[int, tuple[Tensor, Tensor]]


@dataclass
class States:
    """The sequences of a pass, whose tokens follow each other in its inputs. The pass replaces `rows`."""

    rows: list[State]  # empty at the start of a text
    lengths: list[int]


def state_bytes(state: State) -> int:
    return sum(tensor.nbytes for tensors in state.values() for tensor in tensors)


class Call(NamedTuple):
    """What a layer gives its attention function."""

    module: Any
    query: Tensor  # [sequence, query head, token, channel]
    key: Tensor
    value: Tensor
    hidden: Any
    options: dict[str, Any]

    @property
    def number(self) -> int:
        return self.module.layer_idx


@dataclass
class _Pass:
    attend: Callable[[Call], Tensor | None]  # returns what is shaped as the query, or None to end the pass there
    states: States
    hidden: Any = None


class _EndOfPass(Exception):
    pass


def attach(network: Any, recurrent: Iterable[int]) -> None:
    """From now on the network runs only through `run`."""
    from transformers import AttentionInterface

    AttentionInterface.register("kvexp", _attention)
    decoder = network.get_decoder()
    decoder.config._attn_implementation = "kvexp"
    for number in recurrent:
        module = decoder.layers[number].linear_attn
        module.forward = partial(_recur, module.forward, number)


def note_inputs(attention: nn.Module) -> None:
    """Its calls will have `hidden`."""
    attention.register_forward_pre_hook(_note_hidden, with_kwargs=True)


def run(
    decoder: Any, inputs: Tensor, positions: Tensor, attend: Callable[[Call], Tensor | None], states: States
) -> Tensor | None:
    given = {"inputs_embeds" if inputs.is_floating_point() else "input_ids": inputs}
    states.rows = [dict(row) for row in states.rows]
    with suppress(_EndOfPass):
        return decoder(**given, position_ids=positions, use_cache=False, kvexp=_Pass(attend, states))[0]
    return None


def _note_hidden(module: nn.Module, args: tuple, kwargs: dict) -> None:
    kwargs["kvexp"].hidden = args[0] if args else kwargs["hidden_states"]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *, kvexp: _Pass, **options: Any
) -> tuple[Tensor, None]:
    output = kvexp.attend(Call(module, query, key, value, kvexp.hidden, options | {"mask": attention_mask}))
    if output is None:
        raise _EndOfPass
    return output.transpose(1, 2), None


def _recur(forward: Callable, number: int, hidden_states: Tensor, *, kvexp: _Pass, **_: Any) -> Tensor:
    """A recurrent layer, once for all the sequences that bring the same number of tokens."""
    states = kvexp.states
    pieces = list(hidden_states.flatten(0, 1).split(states.lengths))
    groups = defaultdict(list)
    for index, (row, length) in enumerate(zip(states.rows, states.lengths, strict=True)):
        groups[length, number in row].append(index)
    for (_length, started), members in groups.items():
        before = (states.rows[index][number] for index in members if started)
        cache = _RecurrentCache(*map(torch.stack, zip(*before, strict=True)))
        outputs = forward(torch.stack([pieces[index] for index in members]), cache=cache)
        for index, output, inputs, memory in zip(members, outputs, cache.inputs, cache.memory, strict=True):
            pieces[index], states.rows[index][number] = output, (inputs, memory)
    return torch.cat(pieces).view_as(hidden_states)


@dataclass
class _RecurrentCache:
    """What a Gated DeltaNet asks of a cache. The stock one writes in place, which would spoil a shared state."""

    inputs: Any = None  # [sequence, channel, token]
    memory: Any = None

    def get_conv_state(self, *_: Any, **__: Any) -> None:
        """None keeps it from the single-token path, which writes in place."""

    def update_conv_state(self, inputs: Tensor, *_: Any, conv_kernel_size: int, **__: Any) -> Tensor:
        earlier = inputs.new_zeros(*inputs.shape[:2], conv_kernel_size - 1) if self.inputs is None else self.inputs
        joined = torch.cat([earlier, inputs], -1)
        self.inputs = joined[..., inputs.shape[-1] :].clone()
        return joined

    def get_recurrent_state(self, *_: Any, **__: Any) -> Tensor | None:
        return self.memory

    def update_recurrent_state(self, memory: Tensor, *_: Any) -> None:
        self.memory = memory

    def get_recurrent_states_to_keep(self, *_: Any) -> int:
        return 0


def ropes(decoder: Any) -> Iterator[Rope]:
    """One for each kind of layer."""
    for module in decoder.modules():
        for name, frequencies in module.named_buffers(recurse=False):
            if name.endswith("inv_freq") and "original" not in name:
                gain = getattr(module, name.replace("inv_freq", "attention_scaling"), 1.0)
                yield Rope(frequencies.float().clone(), float(gain))


def freeze_long_rope(decoder: Any, long_after: int) -> list[Tensor]:
    """The short and the long frequencies. Stock LongRoPE chooses by a pass's largest position, and so by its batch."""
    rotary, found = decoder.rotary_emb, []
    for position in (0, long_after):
        positions = torch.tensor([[position]], device=rotary.inv_freq.device)
        rotary(positions.float(), positions)
        found.append(rotary.inv_freq.float().clone())
    rotary.rope_type = "default"
    set_frequencies(decoder, found[0])
    return found


def set_frequencies(decoder: Any, frequencies: Tensor) -> None:
    decoder.rotary_emb.inv_freq = frequencies


def logits(network: Any, hidden: Tensor) -> Tensor:
    config = network.config.get_text_config()
    result = network.get_output_embeddings()(hidden)
    if (factor := getattr(config, "logit_scale", None)) is not None:
        result = result * factor
    if (divisor := getattr(config, "logits_scaling", None)) is not None:
        result = result / divisor
    # The multimodal Gemma 3 keeps the field in its text configuration, and does not apply it.
    if (cap := getattr(config, "final_logit_softcapping", None)) and network.config.model_type != "gemma3":
        result = torch.tanh(result / cap) * cap
    return result


def output_projection(attention: nn.Module) -> nn.Module:
    return _part(attention, "output projection", "o_proj", "out_proj", "c_proj", "dense")


def final_norm(decoder: nn.Module) -> nn.Module:
    return _part(decoder, "final norm", "norm", "ln_f", "final_layernorm", "final_layer_norm")


def _part(module: nn.Module, what: str, *names: str) -> nn.Module:
    for name in names:
        if getattr(module, name, None) is not None:
            return getattr(module, name)
    raise KvexpError(f"the press reads the {what}, which kvexp cannot find in {type(module).__name__}")


def fork(network: Any) -> Any:
    """Modules and a configuration of its own over the same weights."""
    shared: dict[int, Any] = {}
    for module in network.modules():
        for weight in module.parameters(recurse=False):  # a new handle, since `requires_grad` is the handle's
            shared[id(weight)] = nn.Parameter(weight.detach(), False) if weight.requires_grad else weight
        for name, value in (*module.named_buffers(recurse=False), *vars(module).items()):
            if isinstance(value, Tensor) and "inv_freq" not in name:  # LongRoPE overwrites those
                shared[id(value)] = value
    return copy.deepcopy(network, shared)


def stock_logits(network: Any, tokens: Tensor, hidden: Callable[[int], Tensor | None], n_last: int) -> Tensor:
    """From a network that is not attached yet. `hidden(layer)` is `[sequence, query head, query, key]`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    def hide(module: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        if (more := hidden(module.layer_idx)) is None:
            return args, kwargs
        mask = kwargs["attention_mask"]
        more = more[:, :, -mask.shape[2] :].to(mask.device)  # a shared layer may compute only the last queries
        return args, kwargs | {"attention_mask": torch.where(more, torch.finfo(mask.dtype).min, mask)}

    decoder = network.eval().get_decoder()
    # Eager attention rounds its logits to the model's type, which some models cannot bear. The fused kernel does not,
    # but it ignores soft-capping. Either way, `hide` gets eager attention's mask.
    AttentionInterface.register("kvexp_stock", AttentionInterface()["sdpa"])
    AttentionMaskInterface.register("kvexp_stock", AttentionMaskInterface()["eager"])
    is_fused = decoder._supports_sdpa and not getattr(decoder.config, "attn_logit_softcapping", None)
    decoder.config._attn_implementation = "kvexp_stock" if is_fused else "eager"
    with torch.no_grad(), ExitStack() as hooks:
        for module in decoder.modules():
            if hasattr(module, "layer_idx") and type(module).__name__.endswith("Attention"):
                hooks.enter_context(module.register_forward_pre_hook(hide, with_kwargs=True))
        output = network(input_ids=tokens.to(network.device), use_cache=False, logits_to_keep=n_last)
    return output.logits[:, -n_last:].float().cpu()
