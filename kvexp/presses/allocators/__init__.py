"""Allocators, by the names that `allocator:` takes in a preset."""

from kvexp.presses.allocators.cascade import Cascade
from kvexp.presses.allocators.chunks import BlockByBlock, Chunk, ChunkBudgets
from kvexp.presses.allocators.composite import CompositeTokens
from kvexp.presses.allocators.critical import CriticalAdaKV, CriticalKV
from kvexp.presses.allocators.outcome import StreamingHeads, Threshold
from kvexp.presses.allocators.ranked import AdaKV, Global, Pyramid, TopK
from kvexp.presses.allocators.tables import LUKV, PerLayer
from kvexp.presses.allocators.whole_chunks import ChunkKV, EntropyGatedChunkKV
