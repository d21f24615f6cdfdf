"""The independent answer: the stock model, fed one token at a time, over a list of pairs for each head."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from transformers import AttentionInterface, AutoConfig

from kvexp.presses import Quantiser
from tests.support.models import auto_class
from tests.support.naive import Naive

KINDS = "keys", "values"


class Blur(Quantiser):
    """Smooth, so that no last bit flips a code; and a second rounding, or another group, would show."""

    group: int = 1
    scaled: bool = False

    @property
    def key_group(self):
        return self.group

    def round(self, x, kind):
        axis = -2 if kind == "keys" and self.group > 1 else -1
        return 0.6 * x + 0.3 * x.mean(axis, keepdim=True) + 0.2 * x.sin()

    def scale(self, x, kind):
        return x.abs().amax(1, keepdim=True) + 0.5 if self.scaled else None

    def nbytes(self, kind, head_dim):
        return 3 if kind == "keys" else 5

    def group_bytes(self, head_dim):
        return 7


@dataclass
class Pair:
    origin: int
    keys: torch.Tensor
    values: torch.Tensor
    key_group: int | None = None  # once its key is rounded, the first origin of its group
    value_is_exact: bool = True


class Reference:
    def __init__(self, folder):
        AttentionInterface.register("reference", lambda module, *given, **options: module.attend(*given, **options))
        auto = auto_class(AutoConfig.from_pretrained(folder))
        self.network = auto.from_pretrained(folder, attn_implementation="reference", dtype=torch.float32)
        self.sources = Naive(folder).sources
        for number, layer in enumerate(self.network.get_decoder().layers):
            if hasattr(layer, "self_attn"):
                layer.self_attn.attend = lambda *given, n=number, **options: self._attend(n, *given, **options)

    @torch.no_grad()
    def logprobs(self, quantiser, rounded, context, keep, fed, evicts=None):
        """After each token of `fed`. `evicts(position, layer, head, origin)` is asked after each, too."""
        self.quantiser, self.rounded, self.heads, self.scales, self.position = quantiser, [], defaultdict(list), {}, 0
        cache = self.network(torch.tensor([context])).cache
        self.rounded, self.position = rounded, len(context)
        for number in rounded:
            every = [pairs for (n, _), pairs in self.heads.items() if n == number]
            for kind in KINDS:
                x = torch.stack([torch.stack([getattr(pair, kind) for pair in pairs]) for pairs in every])
                scale = quantiser.scale(x, kind)
                self.scales[number, kind] = (torch.ones(()) if scale is None else scale).expand(len(x), 1, x.shape[2])
        self._keep(lambda number, head, origin: number not in keep or keep[number][head, origin])
        self._settle()
        found, self.history = [], []
        for token in fed:
            found.append(self.network(torch.tensor([[token]]), cache=cache).logits[0, -1].log_softmax(-1))
            self.position += 1
            self._settle()
            self.history.append(self.nbytes())
            if evicts:
                self._keep(lambda *pair: not evicts(self.position, *pair))
        return torch.stack(found) if found else None

    def nbytes(self):
        """Of the layers that are rounded, without the scales."""
        total, quantiser = 0, self.quantiser
        for pairs in (pairs for (number, _), pairs in self.heads.items() if number in self.rounded):
            for pair in pairs:
                size = len(pair.keys)
                total += pair.keys.nbytes if pair.key_group is None else quantiser.nbytes("keys", size)
                total += pair.values.nbytes if pair.value_is_exact else quantiser.nbytes("values", size)
            if quantiser.key_group > 1 and pairs:
                total += len({pair.key_group for pair in pairs} - {None}) * quantiser.group_bytes(size)
        return total

    def _keep(self, stays):
        for (number, head), pairs in self.heads.items():
            pairs[:] = [pair for pair in pairs if stays(number, head, pair.origin)]

    def _settle(self):
        quantiser, size = self.quantiser, self.quantiser.key_group
        for (number, head), pairs in self.heads.items():
            if number not in self.rounded:
                continue
            key_scale, value_scale = (self.scales[number, kind][head] for kind in KINDS)
            waiting = [pair for pair in pairs if pair.key_group is None]
            count = len(waiting) - (len(waiting) % quantiser.residual if size > 1 else quantiser.residual)
            for group in (waiting[start : start + size] for start in range(0, count, size)):
                keys = quantiser.round(torch.stack([pair.keys for pair in group]) / key_scale, "keys") * key_scale
                for pair, key in zip(group, keys, strict=True):
                    pair.keys, pair.key_group = key, group[0].origin
            waiting = [pair for pair in pairs if pair.value_is_exact]
            for pair in waiting[: max(0, len(waiting) - quantiser.residual)]:
                pair.values = (quantiser.round(pair.values / value_scale, "values") * value_scale)[0]
                pair.value_is_exact = False

    def _attend(self, number, query, key, value, mask, scaling, sliding_window=None, **_):
        count, output = query.shape[2], []
        for head in range(key.shape[1]) if number not in self.sources else ():
            new = zip(key[0, head, -count:], value[0, head, -count:], strict=True)
            self.heads[number, head] += [Pair(self.position + place, *pair) for place, pair in enumerate(new)]
        if not self.quantiser.residual:
            self._settle()
        for head, queries in enumerate(query[0].unflatten(0, (key.shape[1], -1))):
            pairs = self.heads[self.sources.get(number, number), head]
            keys, values = (torch.stack([getattr(pair, kind) for pair in pairs]) for kind in KINDS)
            age = self.position + torch.arange(count)[:, None] - torch.tensor([pair.origin for pair in pairs])
            logits = (queries @ keys.T * scaling).masked_fill((age < 0) | (age >= (sliding_window or 2**30)), -1e30)
            output.append(logits.softmax(-1) @ values)
        return torch.cat(output).transpose(0, 1)[None], None
