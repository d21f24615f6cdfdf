"""Parts of a press that were trained or calibrated for one model."""

import pickle
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from pydantic import InstanceOf
from torch import Tensor

from kvexp.engine.layer import Layer
from kvexp.errors import KvexpError, MeaninglessCell
from kvexp.models.architecture import Architecture
from kvexp.models.snapshots import NotPublished, Snapshot, fetch
from kvexp.presses.component import Component

GITHUB = "https://raw.githubusercontent.com"
FIT_RECORD = "fit.json"  # beside the weights that `python -m kvexp fit` has written


class Checkpointed(Component):
    # A Hub id or a folder; None for the one published for the model. `bind` replaces it with the files.
    checkpoint: str | InstanceOf[Snapshot] | None = None

    def files(self, architecture: Architecture) -> Sequence[str]:
        return "config.json", "*.safetensors"

    def published(self, architecture: Architecture) -> str:
        """The Hub id, or a folder, of the checkpoint for this model. Raises `MeaninglessCell` if there is none."""
        raise NotImplementedError

    def read(self, folder: Path, architecture: Architecture) -> dict[str, Tensor]:
        """The tensors, checked with `by_layer` or `with_shapes`."""
        raise NotImplementedError

    @property
    def fitted_by(self) -> str | None:
        """The press to give to `python -m kvexp fit`, if that can make this checkpoint."""
        return None

    @property
    def given(self) -> str | None:
        """The checkpoint that the user has named."""
        return str(self.checkpoint.folder) if isinstance(self.checkpoint, Snapshot) else self.checkpoint

    @property
    def folder(self) -> Path:
        assert isinstance(self.checkpoint, Snapshot), "the press is not bound"
        return self.checkpoint.folder

    def bind(self, architecture: Architecture) -> Self:
        what = f"{self.title} checkpoint for {architecture.name}"

        def missing(error: KvexpError) -> KvexpError:
            """A grid skips a press that has none published, but not one whose Hub is out of reach."""
            unpublished = not self.given and isinstance(error, NotPublished | MeaninglessCell)
            kind = MeaninglessCell if unpublished else KvexpError
            advice = "Give one as press.checkpoint=<Hub id or folder>"
            if self.fitted_by and not self.given:
                model = shlex.quote(f"model.name={architecture.name}")
                advice += f", or make one: python -m kvexp fit press={self.fitted_by} {model} fit.to=FOLDER"
            return kind(f"found no {what}: {error}. {advice}")

        try:
            name = self.given or self.published(architecture)
            snapshot = fetch(name, (*self.files(architecture), FIT_RECORD), what="checkpoint")
        except KvexpError as error:
            raise missing(error) from None
        try:
            self.read(snapshot.folder, architecture)
        except MeaninglessCell as error:
            raise missing(error) from None
        except pickle.UnpicklingError:  # torch's message would advise loading it unsafely
            raise KvexpError(f"{name} is not a {what}: its pickle is damaged, or holds more than weights") from None
        except Exception as error:  # the readers of five formats share no base class
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
            raise KvexpError(f"{name} is not a {what}: {reason}") from error
        return self.model_copy(update={"checkpoint": snapshot})

    def weights(self, layer: Layer, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """This layer's part of tensors that `by_layer` has checked."""
        model, key = layer.model, (type(self), self.checkpoint)
        numbers = model.architecture.compressible

        def part() -> dict[str, Tensor]:
            whole = model.loaded(key, lambda: self.read(self.folder, model.architecture))
            rows = {
                name: numbers.index(layer.number) if len(x) == len(numbers) else layer.number
                for name, x in whole.items()
            }
            return {name: whole[name][row].to(layer.keys.device, dtype) for name, row in rows.items()}

        return model.loaded((key, layer.number, dtype), part)


def by_layer(
    tensors: dict[str, Tensor], shapes: dict[str, tuple[int, ...]], architecture: Architecture
) -> dict[str, Tensor]:
    """`with_shapes`, after a first axis of all the model's layers or of the compressible ones alone."""
    n_stored = len(tensors[next(iter(shapes))])
    n_layers = n_stored if n_stored == len(architecture.compressible) else len(architecture.layers)
    return with_shapes(tensors, {name: (n_layers, *shape) for name, shape in shapes.items()})


def with_shapes(tensors: dict[str, Tensor], shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise KvexpError(f"its {name} is {list(tensors[name].shape)}, where the model needs {list(shape)}")
    return {name: tensors[name] for name in shapes}


def hub_id(architecture: Architecture) -> str:
    """The name that checkpoints are published under."""
    if Path(architecture.name).expanduser().is_dir():  # its name proves nothing, and is not the Hub's business
        raise MeaninglessCell("the model is a local folder")
    return architecture.name


def short_name(architecture: Architecture) -> str:
    return hub_id(architecture).rpartition("/")[2]


def from_github(place: str, files: Sequence[str]) -> str:
    """A cached folder with these files of `owner/repository/branch/folder`."""
    from huggingface_hub import cached_assets_path

    folder = cached_assets_path("kvexp", subfolder=place)
    for name in (name for name in files if not (folder / name).exists()):
        try:
            torch.hub.download_url_to_file(f"{GITHUB}/{place}/{name}", str(folder / name), progress=False)
        except OSError as error:
            raise KvexpError(f"cannot download {GITHUB}/{place}/{name} ({error})") from error
    return str(folder)
