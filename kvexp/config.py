"""A cell's settings, checked. Imports nothing heavy, so that a mistake is reported at once."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

_PACKAGE = Path(__file__).resolve().parent
# The built-in presets. A wheel has them inside the package, a checkout beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
GROUPS = tuple(sorted(path.name for path in CONF.iterdir() if path.is_dir()))
MAX_SAMPLES = 4096


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Count = Annotated[int, Field(ge=1, strict=True)]
Number = Annotated[float, BeforeValidator(_not_a_flag)]


class _Checked(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class ModelSettings(_Checked):
    name: str = Field(min_length=1)
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    device_map: Literal["auto", "balanced", "sequential"] | None = None
    chat_template: bool = True
    check: bool = True
    config: dict[str, Any] = {}


class PressSettings(_Checked):
    """The other keys are components and their options, which `presses.catalog` checks."""

    model_config = ConfigDict(extra="allow")

    structure_demotion: float = Field(0.0, ge=0, lt=1)
    structure_min_repeats: Count = 4
    structure_joiners: bool = False


class QuantSettings(_Checked):
    """The other keys are the quantiser's options."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(default="none", min_length=1)
    quantiser: Any = None

    @model_validator(mode="before")
    @classmethod
    def _is_named(cls, given: Any) -> Any:
        """`none` is the name of no quantiser, and of nothing else."""
        if not isinstance(given, dict):
            return given
        if (part := given.get("quantiser")) is None:
            return given | {"name": "none"}
        part = part.get("name") if isinstance(part, dict) else part
        title = part.rpartition(".")[2] if isinstance(part, str) else getattr(part, "__name__", type(part).__name__)
        return given | {"name": title} if given.get("name", "none") == "none" else given


class SamplingSettings(_Checked):
    temperature: Number = Field(default=0.0, ge=0)  # 0 is greedy
    top_p: Number = Field(default=1.0, gt=0, le=1)
    top_k: Count | None = None


class ExecutorSettings(_Checked):
    name: Literal["local", "ray"] = "local"
    address: str | None = None
    workers: Count | None = None
    gpus_per_worker: Count = 1


class Recipe(_Checked):
    """How a press is fitted. It uses only the keys that its recipe in the preset has."""

    contexts: Count | None = None
    length: Count | None = None
    tokens: Count | None = None
    questions: Count | None = None
    reply_tokens: Count | None = None
    steps: Count | None = None
    epochs: Count | None = None
    batch_tokens: Count | None = None
    learning_rate: Number | None = Field(None, gt=0)
    warm_up: int | None = Field(None, ge=0, strict=True)
    ridge: Number | None = Field(None, gt=0)
    width: Count | None = Field(None, le=2**14)
    restore_tokens: Count | None = Field(None, le=2**10)
    rank: Count | None = Field(None, le=2**10)


class FitSettings(Recipe):
    to: Path | None = None
    held_out: Number = Field(gt=0, lt=1)
    recipes: dict[str, Recipe]

    def recipe(self, method: str) -> dict[str, Any]:
        own = self.recipes[method].model_dump(exclude_none=True)
        return own | self.model_dump(include=set(own), exclude_none=True)


class Settings(_Checked):
    press_name: str
    model: ModelSettings
    press: PressSettings
    quant: QuantSettings = QuantSettings()
    dataset: Any
    executor: ExecutorSettings = ExecutorSettings()
    ratio: Number | None = 0.5
    budget: Count | None = None
    query_aware: bool = False
    prefill_chunk: Count | None = None
    sampling: SamplingSettings = SamplingSettings()
    samples: Count = Field(1, le=MAX_SAMPLES)
    thinking: bool = False
    system: str | None = None
    history: Literal["reference", "model"] = "reference"
    max_new_tokens: Count | None = None
    truncate: Literal["right", "middle"] | None = None
    max_context_tokens: Count | None = None
    seed: int = Field(0, ge=0, lt=2**63, strict=True)
    fidelity: bool = False
    save_masks: bool = False
    reference: str | None = Field(None, min_length=1)
    margin: Number = Field(5.0, gt=0, lt=100)
    output_dir: Path = Path("outputs")
    experiment_name: str = Field("kvexp", min_length=1)
    recompute: bool = False
    batch_size: Count | None = None
    fit: FitSettings | None = Field(None, exclude=True)  # for the command of that name alone

    @field_validator("ratio")
    @classmethod
    def _is_fraction(cls, ratio: float | None) -> float | None:
        if ratio is not None and not 0 <= ratio <= 1:
            raise ValueError("must be from 0 to 1: it is the fraction of the cache removed")
        return ratio

    @field_validator("sampling")
    @classmethod
    def _greedy_is_one_cell(cls, sampling: SamplingSettings) -> SamplingSettings:
        return sampling if sampling.temperature else SamplingSettings()  # no filter changes the likeliest token

    @model_validator(mode="after")
    def _has_budget(self) -> Self:
        if self.ratio is None and self.budget is None:
            raise ValueError("set ratio or budget")
        return self
