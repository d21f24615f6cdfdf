"""Rules for evicting while decoding, by the names that `decoding:` takes in a preset."""

from kvexp.presses.decoding.periodic import Decoding
