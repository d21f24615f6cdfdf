"""What settings ask of one context: how it is put to the model, and how it is compressed."""

from dataclasses import dataclass

from kvexp.config import Settings
from kvexp.models.prompts import PromptStyle
from kvexp.presses.budget import Budget
from kvexp.presses.press import Press


@dataclass(frozen=True, eq=False)
class Policy:
    """A press with its ratio or budget. Requests that hold the same object are compressed once."""

    press: Press
    ratio: float | None = None
    pairs: int | None = None  # for each head, instead of a ratio

    @staticmethod
    def of(settings: Settings, press: Press) -> "Policy":
        return Policy(
            press, settings.ratio if press.uses_ratio else None, settings.budget if press.uses_ratio else None
        )

    def budget(self, n_tokens: int) -> Budget:
        return Budget(self.ratio or 0.0) if self.pairs is None else Budget.of_pairs(self.pairs, n_tokens)


UNCOMPRESSED = Policy(Press())


def prompt_style(settings: Settings, press: Press) -> PromptStyle:
    own = press.scorer is not None and press.scorer.core.query_aware
    return PromptStyle(
        chat_template=settings.model.chat_template,
        question="appended" if own else "joined" if settings.query_aware else "uncompressed",
        truncate=settings.truncate,
        max_context_tokens=settings.max_context_tokens,
        max_new_tokens=settings.max_new_tokens,
        thinking=settings.thinking,
        system=settings.system,
    )
