"""Published layouts, known by their columns. Each maps a record to the plain fields, or declines with None."""

from kvexp.data.layouts import benchmarks, chat, longbench, scbench
from kvexp.data.layouts.base import Reading
from kvexp.data.records import Record

_LAYOUTS = (
    chat.messages,
    scbench.scbench,
    longbench.longbench,
    longbench.longbench_v2,
    benchmarks.ruler,
    benchmarks.squad,
    benchmarks.hotpotqa,
    benchmarks.gsm8k,
    benchmarks.math,
)


def recognise(record: Record, source: str) -> Reading:
    """`source` is a path, which may name the task."""
    return next(filter(None, (layout(record, source) for layout in _LAYOUTS)), Reading())
