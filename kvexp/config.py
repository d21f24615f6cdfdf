"""A cell's settings, checked. Imports nothing heavy, so that a mistake is reported at once."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from kvexp.data.settings import parse_dataset
from kvexp.errors import KvexpError, invalid_settings

Count = Annotated[int, Field(ge=1, strict=True)]


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


class _Checked(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class ModelSettings(_Checked):
    name: str = Field(min_length=1)
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    device_map: Literal["auto", "balanced", "sequential"] | None = None
    chat_template: bool = True
    config: dict[str, Any] = {}


class PressSettings(_Checked):
    """The other keys are components and their options, which `presses.catalog` checks."""

    model_config = ConfigDict(extra="allow")

    structure_demotion: float = Field(0.0, ge=0, lt=1)
    structure_min_repeats: Count = 4


class ExecutorSettings(_Checked):
    name: Literal["local", "ray"] = "local"
    address: str | None = None
    workers: Count | None = None
    gpus_per_worker: Count = 1


class Settings(_Checked):
    press_name: str
    model: ModelSettings
    press: PressSettings
    dataset: Any
    executor: ExecutorSettings = ExecutorSettings()
    ratio: Annotated[float, BeforeValidator(_not_a_flag)] | None = 0.5
    budget: Count | None = None
    query_aware: bool = False
    max_new_tokens: Count | None = None
    truncate: Literal["right", "middle"] | None = None
    max_context_tokens: Count | None = None
    seed: int = Field(0, ge=0)
    fidelity: bool = False
    save_masks: bool = False
    output_dir: Path = Path("outputs")
    experiment_name: str = Field("kvexp", min_length=1)
    recompute: bool = False
    batch_size: Count | None = None

    @field_validator("ratio")
    @classmethod
    def _is_fraction(cls, ratio: float | None) -> float | None:
        if ratio is not None and not 0 <= ratio <= 1:
            raise ValueError("must be from 0 to 1: it is the fraction of the cache removed")
        return ratio

    @model_validator(mode="after")
    def _has_budget(self) -> Self:
        if self.ratio is None and self.budget is None:
            raise ValueError("set ratio or budget")
        return self


def parse_settings(config: dict[str, Any], press_name: str | None) -> Settings:
    """Check one composed configuration."""
    for group in ("model", "press", "dataset", "executor"):
        if not isinstance(config.get(group), dict) or (group == "press" and press_name is None):
            raise KvexpError(f"{group} must name a preset. See python -m kvexp --help")
    given = {key: value for key, value in config.items() if key != "demotion"}  # the press has its values by now
    given |= {"press_name": press_name, "dataset": parse_dataset(config["dataset"])}
    if given.get("budget") is not None:
        given["ratio"] = None
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        raise invalid_settings(error) from None
