"""Which parts of a press get each of its options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvexp.errors import KvexpError
from kvexp.presses.allocators import Pyramid, Threshold
from kvexp.presses.decoding.base import DecodingRule
from kvexp.presses.scorers import AttentionRMS, KVzip, SnapKV
from kvexp.presses.transforms import AttentionMatching, RestoreKV

# Options that mean one thing to several kinds of part.
_SHARED: dict[str, tuple[type, ...]] = {
    "seed": (object,),
    "window_size": (SnapKV, Pyramid),
    "kvzip_plus_normalization": (KVzip, RestoreKV),
    "chunk_size": (KVzip, AttentionRMS, AttentionMatching),
    "max_queries": (AttentionRMS, AttentionMatching),
    "threshold": (Threshold, DecodingRule),
    "sliding_window_size": (Threshold, DecodingRule),
}


@dataclass(eq=False)
class Draft:
    """A part before it is built."""

    key: str  # where it stands in the preset
    cls: type
    defaults: Mapping[str, Any]  # of the options that it takes
    options: dict[str, Any] = field(default_factory=dict)  # at first, those addressed to it
    instance: Any = None  # that the options alter


def hand_out(options: Mapping[str, Any], drafts: list[Draft]) -> None:
    """Give each option to the parts that have it, unless it would mean different things to them."""
    for name, value in options.items():
        takers = [draft for draft in drafts if name in draft.defaults and name not in draft.options]
        if not takers:
            offered = sorted({key for draft in drafts for key in draft.defaults.keys() - draft.options.keys()})
            raise KvexpError(f"press.{name} is not an option of this press, which has {offered or 'none'}")
        first, kinds = takers[0], _SHARED.get(name, ())
        alike = [d for d in takers if d.cls is first.cls or (issubclass(d.cls, kinds) and issubclass(first.cls, kinds))]
        other = next((draft for draft in takers if draft not in alike), None)
        # A preset lists its defaults, which asks nothing of a part that is added to it.
        if other is not None and value != first.defaults[name]:
            raise KvexpError(
                f"press.{name}={value} could be meant for {first.cls.__name__} or for {other.cls.__name__}. Give one "
                f"of them its own value, as in '++press.{other.key}={{name:{other.cls.__name__},{name}:<value>}}'"
            )
        for draft in alike:
            draft.options[name] = value
