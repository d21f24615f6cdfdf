"""Scorers, by the names that `scorer:` takes in a preset."""

from kvexp.presses.scorers.expected import ExpectedAttention
from kvexp.presses.scorers.kvcompose import KVCompose
from kvexp.presses.scorers.kvzip import KVzip
from kvexp.presses.scorers.simple import KeyDiff, Knorm, Random, StreamingLLM
from kvexp.presses.scorers.window import TOVA, Finch, SnapKV
