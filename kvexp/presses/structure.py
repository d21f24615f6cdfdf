from kvexp.presses.adjusters.base import scaled
from kvexp.presses.token_kinds import token_kinds

__all__ = ["scaled", "token_kinds"]
