"""The budget contract, checked on the real masks and tensors of every row. These are not `assert`s: `-O` keeps them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvexp.engine.cache import Cache
from kvexp.errors import GuardError
from kvexp.presses.budget import Budget


def _refuse(broken: Tensor, numbers: Sequence[int], what: str) -> None:
    """`broken` is `[layer, ...]`."""
    if broken.any():
        raise GuardError(f"layer {numbers[int(broken.nonzero()[0, 0])]}: {what}")


def grouped(per_head: Tensor, ndim: int) -> Tensor:
    """Add `[layer, head]` up to the level that a quota is declared at."""
    return per_head if ndim == 2 else per_head.sum(1) if ndim == 1 else per_head.sum()


def check_scores(scores: Tensor, shape: tuple[int, ...], numbers: Sequence[int]) -> None:
    if scores.shape != shape:
        raise GuardError(
            f"layer {numbers[0]}: scores must be [head, token] = {list(shape[1:])}, not {list(scores.shape[1:])}"
        )
    _refuse(scores.isnan(), numbers, "a score is NaN")


def check_factors(factors: Tensor, n_tokens: int, culprit: str) -> None:
    if not (
        isinstance(factors, Tensor) and factors.shape == (n_tokens,) and (factors.isfinite() & (factors > 0)).all()
    ):
        raise GuardError(f"{culprit} must give a tensor of {n_tokens} finite factors above 0, one for each token")


def check_count(keep: Tensor, quota: Tensor | None, shape: tuple[int, ...], numbers: Sequence[int]) -> None:
    if keep.shape != shape or keep.dtype != torch.bool:
        raise GuardError(
            f"layer {numbers[0]}: the mask must be boolean {list(shape)}, not {keep.dtype} {list(keep.shape)}"
        )
    if quota is None:
        return
    counts = grouped(keep.sum(2), quota.ndim)
    wrong = counts != quota
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        place = f"layer {numbers[at[0]]}" if at else f"layers {numbers[0]} to {numbers[-1]}"
        raise GuardError(f"{place}: keeps {counts[at]} pairs where its budget is {quota.expand_as(counts)[at]}")


def check_ratio(counts: Tensor, n_tokens: int, budget: Budget, slack: int, numbers: Sequence[int]) -> None:
    """`counts[layer, head]`, before the floors."""
    kept = int(counts.sum()) / counts.numel()
    if abs(kept - budget.exact(n_tokens)) > slack:
        raise GuardError(
            f"layers {numbers[0]} to {numbers[-1]}: {1 - kept / n_tokens:.3g} of the pairs are removed, "
            f"where {float(budget.ratio):.3g} was asked for"
        )


def check_protected(keep: Tensor, protected: Tensor, quota: Tensor | None, numbers: Sequence[int]) -> None:
    """A protected token may go only when all that shares its budget is protected, and then in the fixed order."""
    dropped = ~keep & (protected > 0)
    if not dropped.any():
        return
    ndim = 2 if quota is None else quota.ndim
    others = grouped((keep & (protected == 0)).sum(2), ndim) > 0
    _refuse(
        dropped.any(2) & (others[:, None] if ndim == 1 else others), numbers, "a protected token that fits is evicted"
    )
    least_kept = torch.where(keep, protected, 2**31).amin(2)
    _refuse((protected * dropped).amax(2) > least_kept, numbers, "protected tokens are evicted out of order")


def check_demotion(keep: Tensor, undemoted: Tensor, numbers: Sequence[int]) -> None:
    if keep.sum() != undemoted.sum():
        what = f"demotion changed the count from {undemoted.sum()} to {keep.sum()} pairs"
        _refuse(keep.sum((1, 2)) != undemoted.sum((1, 2)), numbers, what)


def check_not_empty(counts: Tensor, numbers: Sequence[int]) -> None:
    _refuse(counts.sum(1) == 0, numbers, "no pair is left")


def check_cache(cache: Cache, before: Cache) -> None:
    """What a transform returns must fit in a batch with other cells."""
    if not isinstance(cache, Cache) or len(cache.layers) != len(before.layers):
        raise GuardError(f"a transform must return a Cache of {len(before.layers)} layers")
    if cache.state.keys() != before.state.keys():
        raise GuardError("a transform dropped the recurrent layers' state; use cache.replacing")
    for number, (pairs, old) in enumerate(zip(cache.layers, before.layers, strict=True)):
        if pairs is old:
            continue
        for name, was in vars(old).items():
            new, was = getattr(pairs, name), was if was is not None else old.keep  # a bias may be new, in any type
            if new is None and name == "bias":
                continue
            shape, dtype = (len(was), pairs.keep.shape[-1], *was.shape[2:]), new.dtype if name == "bias" else was.dtype
            if (new.shape, new.dtype, new.device) != (shape, dtype, was.device):
                raise GuardError(
                    f"layer {number}: a transform made the {name} {new.dtype} {list(new.shape)} on {new.device}, "
                    f"not {dtype} {list(shape)} on {was.device}"
                )


def check_transformed(counts: Tensor, expected: Tensor, numbers: Sequence[int]) -> None:
    _refuse(counts != expected, numbers, "a transform changed the number of pairs")


def check_finite(unsound: Tensor, numbers: Sequence[int]) -> None:
    """`unsound[layer]` says whether a kept key or value is NaN or infinite."""
    _refuse(unsound, numbers, "a kept key or value is not finite")
