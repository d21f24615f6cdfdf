"""A `Result` as columns of the store, and back."""

import hashlib
import json
import zlib
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import orjson

from kvexp.results.store.records import Result, TokenView, Usage

_HELD_ELSEWHERE = ("prediction", "score", "vote", "made_with", "kept_per_head", "usage", "view", "keep")
_DETAILS = [field.name for field in fields(Result) if field.name not in _HELD_ELSEWHERE]


def to_json(value: Any) -> str:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS).decode()


def checksum(text: str) -> int:
    """Fits SQLite's integers."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def encode(result: Result, references: Sequence[str]) -> tuple[str, str, bytes, bytes | None, str | None]:
    """The columns prediction, details, arrays, view and keep. The worker looked for `references` in the context."""
    usage, view = result.usage, result.view
    details = {name: value for name in _DETAILS if (value := getattr(result, name)) is not None} | {
        "first_token_logprobs": list(result.first_token_logprobs.items()),
        "shape": (*result.kept_per_head.shape, len(usage.class_tokens), len(usage.position_tokens)),
        "answer_tokens": usage.answer_tokens,
        "answer_kept": usage.answer_kept,
        "references": checksum(json.dumps(references)),
    }
    counts = (result.kept_per_head.ravel(), usage.class_tokens, usage.position_tokens)
    means = (usage.class_kept.ravel(), usage.position_kept)
    return (
        result.prediction,
        to_json(details),
        np.concatenate(counts).astype("<i4").tobytes() + np.concatenate(means).astype("<f4").tobytes(),
        _encode_view(view) if view else None,
        result.keep,
    )


def decode(columns: Sequence[Any], references: Sequence[str], **held_elsewhere: Any) -> Result:
    """`columns` are `encode`'s. What was measured for other references than these is left out."""
    prediction, text, arrays, view, keep = columns
    details = orjson.loads(text)
    layers, heads, classes, bins = details.pop("shape")
    counts = np.frombuffer(arrays, "<i4", layers * heads + classes + bins)
    means = np.frombuffer(arrays, "<f4", offset=counts.nbytes)
    # Format 1 has no checksum, and needs none: its references were part of the answer's key.
    same_references = details.pop("references", None) in (None, checksum(json.dumps(references)))
    usage = Usage(
        class_tokens=counts[layers * heads : -bins],
        class_kept=means[:-bins].reshape(layers, classes),
        position_tokens=counts[-bins:],
        position_kept=means[-bins:],
        answer_tokens=details.pop("answer_tokens") * same_references,
        answer_kept=details.pop("answer_kept") * same_references,
    )
    return Result(
        prediction=prediction,
        kept_per_head=counts[: layers * heads].reshape(layers, heads),
        first_token_logprobs=dict(details.pop("first_token_logprobs")),
        usage=usage,
        keep=keep,
        view=None if view is None else _decode_view(view),
        **details,
        **held_elsewhere,
    )


def _encode_view(view: TokenView) -> bytes:
    return zlib.compress(orjson.dumps({"texts": view.texts, "heads": view.heads.tolist(), "demoted": view.demoted}), 1)


def _decode_view(column: bytes | str) -> TokenView:
    view = orjson.loads(column if isinstance(column, str) else zlib.decompress(column))  # format 1 has plain text
    return TokenView(texts=tuple(view["texts"]), heads=np.array(view["heads"]), demoted=tuple(view["demoted"]))
