"""Where a model comes from: a folder, the Hub, or a network that the caller has loaded."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from kvexp.config import ModelSettings
from kvexp.errors import KvexpError
from kvexp.models import files, seam
from kvexp.models.architecture import describe
from kvexp.models.model import Model
from kvexp.models.prompts import Prompter
from kvexp.models.snapshots import fetch

SMALL_FILES = (
    *("*config.json", "tokenizer*", "vocab.json", "merges.txt", "*tokens*.json"),
    *("chat_template.*", "additional_chat_templates/*"),
)
WEIGHT_FILES = ("*.safetensors", "*.bin", "*.index.json")
# On the Hub, in order of preference. Some repositories hold the same weights several times over.
HUB_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")


def local_accelerator() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def _lacks_bfloat16(device: str) -> bool:
    """As GPUs before Ampere do. A driver with no GPU of its own cannot tell."""
    is_here = device.startswith("cuda") and torch.cuda.is_available()
    return is_here and not torch.cuda.is_bf16_supported(including_emulation=False)


class Source:
    """A model that has been found and checked. Its tokenizer and weights load when first asked for."""

    def __init__(self, settings: ModelSettings, accelerator: str, hashed: bool = True) -> None:
        """`accelerator` is the best device where the model will run. `self.settings` leaves nothing to choose.

        Unless `hashed`, a folder's weights are not read for its revision, which then must not key any result.
        """
        self.settings = settings
        self.is_folder = Path(settings.name).expanduser().is_dir()
        with self._reading("configuration"):
            patterns = SMALL_FILES + self._weight_files() if self.is_folder and hashed else SMALL_FILES
            self.snapshot = fetch(settings.name, patterns, what="model", revision=settings.revision)
            self.config = files.read_config(self.snapshot.folder, settings)
            self.architecture = describe(settings.name, self.config)
        self.settings = self._resolved(accelerator)

    @staticmethod
    def of(network: Any, tokenizer: Any, settings: ModelSettings | None = None) -> "Source":
        return _Borrowed(network, tokenizer, settings)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "prompter"}

    @cached_property
    def prompter(self) -> Prompter:
        with self._reading("tokenizer"):
            return Prompter(files.read_tokenizer(self.snapshot.folder, self.config), self.architecture.max_tokens)

    @cached_property
    def weight_bytes(self) -> int:
        """Once loaded. It fetches nothing."""
        with self._reading("configuration"):
            return files.count_weights(self.config) * getattr(torch, self.settings.dtype).itemsize

    def network(self) -> Any:
        """The stock network, which nobody else holds."""
        if self.settings.dtype == "bfloat16" and _lacks_bfloat16(self.settings.device):
            raise KvexpError("this GPU has no fused attention in bfloat16; set model.dtype=float16")
        folder = self.snapshot.folder
        for pattern in () if self.is_folder else HUB_WEIGHTS:
            folder = fetch(self.settings.name, [pattern], what="model weights", revision=self.snapshot.digest).folder
            if any(folder.glob(pattern)):
                break
        with self._reading("weights"):
            return self._resident(files.read_weights(folder, self.config, self.settings))

    def load(self, network: Any = None) -> Model:
        """Without the check against the stock model, which `engine.check.load_checked` adds."""
        return Model(self.network() if network is None else network, self.architecture, self.prompter.end_tokens)

    def _resident(self, network: Any) -> Any:
        if any(weight.is_meta for weight in network.parameters()):
            raise KvexpError(f"model {self.settings.name} does not fit on its devices, and offloading is not supported")
        return network

    def _weight_files(self) -> tuple[str, ...]:
        """Not those of every subfolder: a trainer's checkpoints lie there."""
        indexes = Path(self.settings.name).expanduser().glob("*.index.json")
        shards = {name for index in indexes for name in json.loads(index.read_bytes()).get("weight_map", {}).values()}
        return WEIGHT_FILES + tuple(sorted(name for name in shards if "/" in name))

    def _resolved(self, accelerator: str) -> ModelSettings:
        device = accelerator if self.settings.device == "auto" else self.settings.device
        if device != "cpu" and not device.startswith(accelerator):
            raise KvexpError(f"model.device={device}: no such device is available")
        dtype = self.settings.dtype
        if dtype == "auto":
            stored = (self.config.dtype or self.config.get_text_config().dtype) if device != "cpu" else None
            dtype = str(stored or torch.float32).removeprefix("torch.")  # type: ignore[assignment]
            dtype = "float16" if dtype == "bfloat16" and _lacks_bfloat16(device) else dtype
        return self.settings.model_copy(update={"device": device, "dtype": dtype, "revision": self.snapshot.digest})

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except KvexpError:
            raise
        except Exception as error:  # transformers, tokenizers and safetensors share no base class
            raise KvexpError(f"cannot load the {part} of model {self.settings.name}: {error}") from error


class _Borrowed(Source):
    """The caller's network and tokenizer stay as they are: kvexp works on a fork over the same weights."""

    def __init__(self, network: Any, tokenizer: Any, settings: ModelSettings | None) -> None:
        from transformers import PreTrainedModel, PreTrainedTokenizerFast

        if hasattr(network, "get_base_model") and not network.active_peft_config.is_prompt_learning:
            network = network.get_base_model()  # peft has put its adapters inside
        if not isinstance(network, PreTrainedModel) or network.get_output_embeddings() is None:
            raise KvexpError(
                f"the network must be a causal language model of transformers, not {type(network).__name__}"
            )
        own = getattr(tokenizer, "tokenizer", tokenizer)  # a processor's
        if not isinstance(own, PreTrainedTokenizerFast):
            raise KvexpError(f"a loaded network needs its fast tokenizer beside it, not {type(own).__name__}")
        name = network.config.name_or_path or type(network).__name__
        settings = settings or ModelSettings(name=name, device="auto")
        for key in ("revision", "dtype", "device", "device_map", "config"):
            if getattr(settings, key) != ModelSettings.model_fields[key].default:
                raise KvexpError(f"{key} cannot be changed in a network that is loaded already")
        loaded = {"name": name, "device": str(network.device), "dtype": str(network.dtype).removeprefix("torch.")}
        self.settings = settings.model_copy(update=loaded)
        self.config, self._network = network.config, self._resident(network)
        self.architecture = describe(name, network.config)
        own = copy.deepcopy(own)  # encoding changes a tokenizer's switches
        own.chat_template = own.chat_template or tokenizer.chat_template
        self.prompter = Prompter(own, self.architecture.max_tokens)

    def network(self) -> Any:
        return seam.fork(self._network)
