"""Transforms, by the names that `transform:` takes in a preset."""

from kvexp.presses.transforms.channels import ThinK
from kvexp.presses.transforms.matching import AttentionMatching
from kvexp.presses.transforms.merging import Merging
from kvexp.presses.transforms.rerotation import KeyRerotation
from kvexp.presses.transforms.restore import RestoreKV
