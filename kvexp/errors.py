"""Failures that the command reports as one message, without a traceback."""

import os
import re
import traceback
from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError

FULL_ERROR = "HYDRA_FULL_ERROR"
# Control characters but the newline and the tab, the marks that reverse a line, and what UTF-8 cannot encode.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class KvexpError(Exception):
    """Bad input, or a fault in the surroundings that the user can mend. The message names the cause."""


class GuardError(KvexpError):
    """A press broke the budget contract."""


class MeaninglessCell(KvexpError):
    """Settings that do not go together. A single run refuses them; a grid skips that cell."""


def printable(text: str) -> str:
    """Users' text for a terminal, which would obey an escape character: that becomes `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def trace(error: BaseException) -> str:
    """The traceback, on lines of its own, if the user has asked for tracebacks; else nothing."""
    return "\n" + "".join(traceback.format_exception(error)).rstrip() if os.environ.get(FULL_ERROR) == "1" else ""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append, or nothing if no name is close."""
    return "".join(f" Did you mean {close}?" for close in get_close_matches(name.lower(), list(known), n=1))


def invalid_settings(error: ValidationError, prefix: str = "") -> KvexpError:
    """Word a validation failure as the command line spells it: `press.window_size=-1: ...`."""
    lines = []
    for problem in error.errors():
        key = ".".join(filter(None, [prefix, *map(str, problem["loc"])]))
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            lines.append(f"{key} is not a setting")
        elif problem["type"] == "missing":
            lines.append(f"{key} must be set")
        elif problem["loc"]:
            lines.append(f"{key}={problem['input']}: {reason[0].lower()}{reason[1:]}")
        else:
            lines.append(reason)
    return KvexpError("; ".join(lines))
