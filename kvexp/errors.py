"""Failures that the command reports as one message, without a traceback."""

from pydantic import ValidationError


class KvexpError(Exception):
    """Bad input, or a fault in the surroundings that the user can mend. The message names the cause."""


class GuardError(KvexpError):
    """A press broke the budget contract."""


class MeaninglessCell(KvexpError):
    """Settings that do not go together. A single run refuses them; a grid skips that cell."""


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
