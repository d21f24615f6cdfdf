"""Numbers as the terminal, the report and the exported tables write them."""

from kvexp.results.analysis.intervals import Estimate

BOUND_MARK = "†"
BOUND_LEGEND = "A conservative bound: too few rows or too little variation for a bootstrap."


def number(value: float, digits: int = 1, signed: bool = False) -> str:
    return f"{value:{'+' if signed else ''}z.{digits}f}"


def interval(found: Estimate, digits: int = 1, signed: bool = False) -> str:
    if found["low"] is None or found["high"] is None:
        return ""
    low, high = number(found["low"], digits, signed), number(found["high"], digits, signed)
    return f"[{low}, {high}]{BOUND_MARK if found['note'] else ''}"


def with_interval(found: Estimate, digits: int = 1, signed: bool = False) -> str:
    return f"{number(found['value'], digits, signed)} {interval(found, digits, signed)}".rstrip()


def excludes_zero(found: Estimate) -> bool:
    return found["low"] is not None and found["high"] is not None and (found["low"] > 0 or found["high"] < 0)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
