"""Rules for evicting while decoding, by the names that `while_decoding:` takes in a preset."""

from kvexp.presses.decoding.cam import CAM
from kvexp.presses.decoding.periodic import Decoding
from kvexp.presses.decoding.threshold import DMS

Threshold = DMS  # after the allocator that it continues
