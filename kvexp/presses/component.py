"""The base of every part of a press: a frozen set of checked options. Equal parts are computed once."""

from typing import Annotated, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field

from kvexp.models.architecture import Architecture

Positive = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class Component(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    # Raise it when a change alters results, so that stored ones are not served. Users' classes are hashed instead.
    version: ClassVar[int] = 1

    def bind(self, architecture: Architecture) -> Self:
        """Called before any work: refuse a model that does not suit, or return a copy that has found its files."""
        return self
