"""`fit.json`: what a checkpoint was fitted for and on, which keeps a run from misusing it."""

import hashlib
import json
import logging
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kvexp.config import ModelSettings
from kvexp.data.catalog import PRACTICE_TASKS
from kvexp.data.passages import TASK as PASSAGE
from kvexp.data.rows import Row
from kvexp.errors import KvexpError
from kvexp.presses.checkpoint import FIT_RECORD

log = logging.getLogger(__name__)

_SHINGLE, _ONE_IN = 32, 32  # characters; those that are kept depend on their own text, and so not on where it was cut
_SHARED = 0.2  # of a passage's shingles
_CUT_FROM_TEXT = PASSAGE, *PRACTICE_TASKS[:2]  # other tasks may share filler, and are judged by the whole context


def mark(text: str) -> str:
    return hashlib.sha256(" ".join(text.split()).encode()).hexdigest()[:12]


def shingles(text: str) -> set[str]:
    text = " ".join(text.split())
    windows = (text[start : start + _SHINGLE] for start in range(len(text) - _SHINGLE + 1))
    return {mark(window) for window in windows if zlib.crc32(window.encode()) % _ONE_IN == 0}


def read_record(folder: Path) -> dict[str, Any] | None:
    if not (folder / FIT_RECORD).is_file():
        return None
    try:
        record = json.loads((folder / FIT_RECORD).read_bytes())
        return {name: record[name] for name in ("key", "fitted_by", "settings", "curves", "marks")}
    except (ValueError, KeyError, TypeError):
        raise KvexpError(f"{folder / FIT_RECORD} is damaged, so what was fitted there is unknown") from None


def check_use(folder: Path, fitted_by: str, model: ModelSettings, rows: Iterable[Row]) -> None:
    if (record := read_record(folder)) is None:
        return
    if record["fitted_by"] != fitted_by:
        raise KvexpError(f"the checkpoint {folder} was fitted for press={record['fitted_by']}, not {fitted_by}")
    name, revision = (record["settings"][key] for key in ("model.name", "model.revision"))
    if revision != model.revision:
        log.warning("The checkpoint %s was fitted for other weights: %s at revision %.12s.", folder, name, revision)
    seen = set(record["marks"])
    for row in rows:
        own = shingles(row.context) if row.task in _CUT_FROM_TEXT else set()
        if mark(row.context) in seen or len(own & seen) > _SHARED * len(own):
            raise KvexpError(
                f"the checkpoint {folder} was fitted on the context of row {row.index} (task {row.task}), which "
                "would flatter its score. Fit it and score it on different texts"
            )
