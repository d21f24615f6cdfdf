"""A total order over pairs, so that ties break the same way on every run and device."""

import torch
from torch import Tensor
from torch.nn.functional import pad

FIRST = torch.iinfo(torch.int64).max
LAST = torch.iinfo(torch.int64).min
_PLACE_BITS = 30  # room for layers x heads x tokens


def priorities(values: Tensor, protected: Tensor | None = None) -> Tensor:
    """Distinct int64 keys for `[layer, head, token]`, larger for pairs to keep sooner.

    Protected tokens come first, larger `protected` sooner. Then come higher values. Ties go to the earlier token,
    then the earlier layer, then the earlier head.
    """
    n_layers, n_heads, n_tokens = values.shape
    # Adding 0 turns -0.0 into 0.0. A float's bits sort as an integer once negative ones are mirrored.
    bits = (values.float() + 0.0).view(torch.int32)
    level = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
    if protected is not None:
        level = torch.where(protected > 0, protected + 2**31, level)
    place = torch.arange(values.numel(), device=values.device).view(n_tokens, n_layers, n_heads).permute(1, 2, 0)
    return ((level << _PLACE_BITS) - place).contiguous()


def in_chunks(x: Tensor, length: int, filler: int = 0) -> Tensor:
    """`[..., token]` as `[..., chunk, token in chunk]`, with `filler` after a short last chunk."""
    return pad(x, (0, -x.shape[-1] % length), value=filler).unflatten(-1, (-1, length))


def top(priority: Tensor, count: int | Tensor) -> Tensor:
    """A mask of the `count` largest along the last axis. A tensor gives each row its own count."""
    n = priority.shape[-1]
    if isinstance(count, int):
        if not 0 < count < n:
            return torch.full_like(priority, count > 0, dtype=torch.bool)
        return priority >= priority.topk(count, sorted=False).values.amin(-1, keepdim=True)
    count = count.to(priority.device).expand(priority.shape[:-1])[..., None]
    threshold = priority.sort(descending=True).values.gather(-1, (count - 1).clamp(0, n - 1))
    return (priority >= threshold) & (count > 0)
