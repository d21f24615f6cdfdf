"""Quantisers, by the names that `quantiser:` takes in a preset."""

from kvexp.presses.quantisers.fp8 import FP8
from kvexp.presses.quantisers.integers import KIVI, Integers
from kvexp.presses.quantisers.turboquant import TurboQuant
