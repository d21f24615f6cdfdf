"""The base of every part of a press: a frozen set of checked options. Equal parts are computed once."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field

from kvexp.models.architecture import Architecture

Positive = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class Component(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __hash__(self) -> int:
        """Lists and mappings among the options count for equality alone."""
        return hash((type(self), *(value for _, value in self if isinstance(value, int | float | str | Component))))

    @property
    def title(self) -> str:
        """For messages."""
        return type(self).__name__

    def bind(self, architecture: Architecture) -> Self:
        """Called before any work: refuse a model that does not suit, or return a copy that has found its files."""
        return self


def is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "kvexp"
