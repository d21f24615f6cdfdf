"""Allocators, by the names that `allocator:` takes in a preset."""

from kvexp.presses.allocators.chunks import Block, Chunk, ChunkBudgets, ChunkKV
from kvexp.presses.allocators.composite import Composite
from kvexp.presses.allocators.critical import CriticalAdaKV, CriticalKV
from kvexp.presses.allocators.ranked import AdaKV, Global, Pyramid, TopK
