"""Transforms, by the names that `transform:` takes in a preset."""

from kvexp.presses.transforms.merging import Merging
from kvexp.presses.transforms.rerotation import KeyRerotation
