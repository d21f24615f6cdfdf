"""Find a model, and load its configuration, tokenizer and weights. No remote code ever runs."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from kvexp.config import ModelSettings
from kvexp.errors import KvexpError
from kvexp.models.architecture import check_family, describe
from kvexp.models.model import Model
from kvexp.models.prompts import Prompter
from kvexp.models.snapshots import fetch

SMALL_FILES = ("*config.json", "tokenizer*", "vocab.json", "merges.txt", "*tokens*.json", "chat_template.*")
WEIGHT_FILES = ("*.safetensors", "*.bin", "*.index.json")
# On the Hub, in order of preference. Some repositories hold the same weights several times over.
HUB_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")


def local_accelerator() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    """Only for a while: the switch also hides the Hub's bars, which the next model's download needs."""
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


class Source:
    """A model that has been found and checked. Its tokenizer and weights load when first asked for."""

    def __init__(self, settings: ModelSettings, accelerator: str) -> None:
        """`accelerator` is the best device where the model will run. `self.settings` leaves nothing to choose."""
        self.settings = settings
        self.is_folder = Path(settings.name).expanduser().is_dir()
        patterns = SMALL_FILES + WEIGHT_FILES if self.is_folder else SMALL_FILES
        self.snapshot = fetch(settings.name, patterns, what="model", revision=settings.revision)
        with self._reading("configuration"):
            from transformers import AutoConfig

            stored = json.loads((self.snapshot.folder / "config.json").read_bytes())
            check_family(settings.name, stored.get("model_type"))
            self.config = AutoConfig.for_model(**stored | settings.config)
        self.architecture = describe(settings.name, self.config)
        self.settings = self._resolved(accelerator)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "prompter"}

    def _resolved(self, accelerator: str) -> ModelSettings:
        device = accelerator if self.settings.device == "auto" else self.settings.device
        if device != "cpu" and not device.startswith(accelerator):
            raise KvexpError(f"model.device={device}: no such device is available")
        dtype = self.settings.dtype
        if dtype == "auto":
            stored = self.config.dtype if device != "cpu" else None
            dtype = str(stored or torch.float32).removeprefix("torch.")  # type: ignore[assignment]
        return self.settings.model_copy(update={"device": device, "dtype": dtype, "revision": self.snapshot.digest})

    @cached_property
    def prompter(self) -> Prompter:
        import transformers

        folder = self.snapshot.folder
        with self._reading("tokenizer"):
            # AutoTokenizer rebuilds the rules from a class name, and some releases then split text otherwise than
            # the published file does: SmolLM2 loses its rule for digits.
            if (folder / "tokenizer.json").exists():
                tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
            else:
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    folder, config=self.config, trust_remote_code=False
                )
        return Prompter(tokenizer, self.architecture.max_tokens)

    def load(self) -> Model:
        from transformers import AutoModelForCausalLM

        settings, folder = self.settings, self._with_weights()
        with _no_progress_bars(), self._reading("weights"):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                folder,
                config=self.config,
                dtype=getattr(torch, settings.dtype),
                device_map=settings.device_map or settings.device,
                trust_remote_code=False,
                output_loading_info=True,
            )
        network, report = loaded
        if report["missing_keys"]:  # transformers would fill them at random
            raise KvexpError(f"model {settings.name} lacks weights, such as {min(report['missing_keys'])}")
        if any(weight.is_meta for weight in network.parameters()):
            raise KvexpError(f"model {settings.name} does not fit on its devices, and offloading is not supported")
        return Model(network, self.architecture)

    def _with_weights(self) -> Path:
        folder = self.snapshot.folder
        for pattern in () if self.is_folder else HUB_WEIGHTS:
            folder = fetch(self.settings.name, [pattern], what="model weights", revision=self.snapshot.digest).folder
            if any(folder.glob(pattern)):
                break
        return folder

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except KvexpError:
            raise
        except Exception as error:  # transformers, tokenizers and safetensors share no base class
            raise KvexpError(f"cannot load the {part} of model {self.settings.name}: {error}") from error
