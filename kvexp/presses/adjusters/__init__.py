"""Adjusters, by the names that `adjuster:` takes in a preset."""

from kvexp.presses.adjusters.demotion import StructureDemotion
