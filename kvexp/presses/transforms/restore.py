"""RestoreKV: a few learned tokens read the whole context before it is cut, and stay in the cache."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import pad

from kvexp.engine.cache import Cache
from kvexp.engine.feed import feed
from kvexp.engine.prefill import Context
from kvexp.errors import KvexpError, MeaninglessCell
from kvexp.models.architecture import Architecture
from kvexp.models.model import Model
from kvexp.presses.budget import Budget
from kvexp.presses.checkpoint import Checkpointed, short_name, with_shapes
from kvexp.presses.scoring import Prefilled
from kvexp.presses.transforms.base import Transform


def require_embeddings(architecture: Architecture) -> None:
    if architecture.needs_token_ids:
        raise MeaninglessCell(f"RestoreKV feeds embeddings, and every layer of {architecture.name} reads token ids")


class RestoreKV(Transform, Checkpointed):
    """https://arxiv.org/abs/2608.01247"""

    reads_evicted = follows_eviction = True
    kvzip_plus_normalization: bool = False  # each scorer has its own checkpoint

    @property
    def fitted_by(self) -> str:
        return f"restorekv{'_plus' * self.kvzip_plus_normalization}"

    def bind(self, architecture: Architecture) -> Self:
        require_embeddings(architecture)
        return super().bind(architecture)

    def files(self, architecture: Architecture) -> Sequence[str]:
        return "adapter_config.json", "adapter_model.*", "restore_embeddings.safetensors"

    def published(self, architecture: Architecture) -> str:
        return f"higokri/RestoreKV-{short_name(architecture)}{'_plus' * self.kvzip_plus_normalization}"

    def read(self, folder: Path, architecture: Architecture) -> dict[str, Tensor]:
        from peft import LoraConfig

        config = LoraConfig.from_json_file(str(folder / "adapter_config.json"))
        plain = config.get("bias", "none") == "none" and config.get("init_lora_weights") in (
            None,
            True,
            False,
            "gaussian",
        )
        if config["peft_type"] != "LORA" or not plain:
            raise KvexpError("its adapter is not plain LoRA, and could change weights that other cells use")
        if not any(folder.glob("adapter_model.*")):
            raise KvexpError("it has no adapter_model file")
        tensors = load_file(folder / "restore_embeddings.safetensors")
        shape = len(tensors["restore_embeddings"]), architecture.width
        return with_shapes(tensors, {"restore_embeddings": shape})

    def appends(self, prefilled: Prefilled) -> int:
        return len(self._load(prefilled.context.model)[1])

    def apply(self, cache: Cache, prefilled: Prefilled, budget: Budget) -> Cache:
        context = prefilled.context
        restored = context.once((RestoreKV, self.checkpoint), lambda: self._restore(context))
        extra = 0, self.appends(prefilled)
        return restored.replacing(
            {
                number: restored.layers[number].masked(pad(cache.layers[number].keep, extra, value=True))
                for number in context.model.architecture.compressible
            }
        )

    def _restore(self, context: Context) -> Cache:
        adapted, embeddings = self._load(context.model)
        return context.cache.followed_by(feed(adapted, context.cache, embeddings), adapted.architecture.windows)

    def _load(self, model: Model) -> tuple[Model, Tensor]:
        def load() -> tuple[Model, Tensor]:
            from peft import LoraConfig, PeftModel, load_peft_weights, set_peft_model_state_dict

            adapted = model.fork()
            wrapper = PeftModel(adapted.network, LoraConfig.from_pretrained(str(self.folder))).eval()
            result: Any = set_peft_model_state_dict(wrapper, load_peft_weights(str(self.folder), device="cpu"))
            if odd := result.unexpected_keys + [key for key in result.missing_keys if "lora_" in key]:
                raise KvexpError(f"the adapter in {self.folder} was not made for this model: see {odd[0]}")
            embeddings = self.read(self.folder, model.architecture)["restore_embeddings"]
            return adapted, embeddings.to(model.device, model.dtype)

        return model.loaded((RestoreKV, self.checkpoint), load)
