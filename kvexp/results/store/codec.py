"""A `Result` as columns of the store, and back."""

from typing import Any

import numpy as np
import orjson

from kvexp.results.store.records import Result, TokenView, Usage


def to_json(value: Any) -> str:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS).decode()


def encode(result: Result) -> tuple[float | None, str, str, bytes, str | None, str | None]:
    """The columns score, prediction, details, arrays, view and keep."""
    usage, view = result.usage, result.view
    details = {
        "shape": (*result.kept_per_head.shape, len(usage.class_tokens), len(usage.position_tokens)),
        "context_tokens": result.context_tokens,
        "truncated_tokens": result.truncated_tokens,
        "generated_tokens": result.generated_tokens,
        "achieved_ratio": result.achieved_ratio,
        "cache_bytes": result.cache_bytes,
        "floors": result.floors,
        "first_token_logprobs": list(result.first_token_logprobs.items()),
        "seconds": result.seconds,
        "answer_tokens": usage.answer_tokens,
        "answer_kept": usage.answer_kept,
        "kl": result.kl,
        "top1": result.top1,
        "vote": result.vote,
        "reasoning": result.reasoning,
        "nll": result.nll,
        "cut_off": result.cut_off,
        "peak_cache_bytes": result.peak_cache_bytes,
        "full_cache_bytes": result.full_cache_bytes,
        "made_with": result.made_with,
    }
    counts = (result.kept_per_head.ravel(), usage.class_tokens, usage.position_tokens)
    means = (usage.class_kept.ravel(), usage.position_kept)
    return (
        None if result.score is None else float(result.score),
        result.prediction,
        to_json(details),
        np.concatenate(counts).astype("<i4").tobytes() + np.concatenate(means).astype("<f4").tobytes(),
        to_json({"texts": view.texts, "heads": view.heads.tolist(), "demoted": view.demoted}) if view else None,
        result.keep,
    )


def decode(
    score: float | None, prediction: str, details: str, arrays: bytes, view: str | None, keep: str | None
) -> Result:
    fields = orjson.loads(details)
    layers, heads, classes, bins = fields.pop("shape")
    counts = np.frombuffer(arrays, "<i4", layers * heads + classes + bins)
    means = np.frombuffer(arrays, "<f4", offset=counts.nbytes)
    usage = Usage(
        class_tokens=counts[layers * heads : -bins],
        class_kept=means[:-bins].reshape(layers, classes),
        position_tokens=counts[-bins:],
        position_kept=means[-bins:],
        answer_tokens=fields.pop("answer_tokens"),
        answer_kept=fields.pop("answer_kept"),
    )
    return Result(
        score=score,
        prediction=prediction,
        kept_per_head=counts[: layers * heads].reshape(layers, heads),
        first_token_logprobs=dict(fields.pop("first_token_logprobs")),
        usage=usage,
        keep=keep,
        view=None if view is None else _decode_view(**orjson.loads(view)),
        **fields,
    )


def _decode_view(texts: list[str], heads: list[int], demoted: list[int]) -> TokenView:
    return TokenView(texts=tuple(texts), heads=np.array(heads), demoted=tuple(demoted))
