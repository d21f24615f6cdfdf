"""Scorers, by the names that `scorer:` takes in a preset."""

from kvexp.presses.scorers.blockwise import CUR, LagKV
from kvexp.presses.scorers.compactor import Compactor, Leverage, NonCausalAttn
from kvexp.presses.scorers.expected import Cap, ExpectedAttention, ExpectedAttentionStats
from kvexp.presses.scorers.heads import DuoAttention, DuoAttentionOnTheFly, SimLayerKV
from kvexp.presses.scorers.kvcompose import KVCompose
from kvexp.presses.scorers.kvgrad import KVgrad
from kvexp.presses.scorers.kvzip import KVzip
from kvexp.presses.scorers.learned import FastKVzip, KVzap, QFilter
from kvexp.presses.scorers.matching import AttentionRMS
from kvexp.presses.scorers.rkv import RKV
from kvexp.presses.scorers.simple import KeyDiff, Knorm, Random, StreamingLLM
from kvexp.presses.scorers.window import TOVA, Finch, ObservedAttention, SnapKV
