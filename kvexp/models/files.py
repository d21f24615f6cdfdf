"""Read a model's configuration, tokenizer and weights from its folder. No remote code ever runs."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from kvexp.config import ModelSettings
from kvexp.errors import KvexpError
from kvexp.models.architecture import FAMILIES, refusal
from kvexp.models.overrides import overridden

# These are widened as they load. Left quantised, they would run kernels that transformers fetches from the Hub.
DEQUANTISED = ("fp8", "mxfp4")


def read_config(folder: Path, settings: ModelSettings) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig

    if not (folder / "config.json").exists():
        raise KvexpError(f"model {settings.name} has no config.json. GGUF files and bare adapters are not supported")
    stored = json.loads((folder / "config.json").read_bytes())
    model_type = stored.get("model_type")
    if model_type not in CONFIG_MAPPING:
        raise refusal(settings.name, model_type, "transformers does not know it, and no remote code is run")
    if model_type not in FAMILIES and _auto_class(model_type) is None:
        raise refusal(settings.name, model_type, "it is not a causal language model")
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if settings.config:
        config = overridden(config, stored, settings.config)
    for part in (config, config.get_text_config()):
        if quantisation := getattr(part, "quantization_config", None):
            if (method := quantisation.get("quant_method", "an unnamed method")) not in DEQUANTISED:
                raise KvexpError(
                    f"model {settings.name} is quantised with {method}; kvexp reads {' and '.join(DEQUANTISED)}. "
                    "Use the checkpoint that it was made from, or load it yourself for kvexp.load(network, tokenizer)"
                )
            quantisation["dequantize"] = True
    return config


def read_tokenizer(folder: Path, config: Any) -> Any:
    import transformers

    # AutoTokenizer rebuilds the rules from a class name, and some releases then split text otherwise than
    # the published file does: SmolLM2 loses its rule for digits.
    if (folder / "tokenizer.json").exists():
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    # A multimodal model may keep its template with its processor, where no tokenizer looks.
    for path in (folder / "chat_template.json", folder / "processor_config.json"):
        if tokenizer.chat_template is None and path.exists():
            tokenizer.chat_template = json.loads(path.read_bytes()).get("chat_template")
    return tokenizer


def read_weights(folder: Path, config: Any, settings: ModelSettings) -> Any:
    dtype = getattr(torch, settings.dtype)
    with _no_progress_bars():
        network, report = _auto_class(config.model_type).from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            device_map=settings.device_map or settings.device,
            trust_remote_code=False,
            attn_implementation=None,  # config.json could name a kernel on the Hub
            experts_implementation=None,
            use_kernels=False,  # on a GPU, transformers would fetch code from the Hub, which no result's key covers
            output_loading_info=True,
        )
    if report["missing_keys"]:  # transformers would fill them at random
        raise KvexpError(f"model {settings.name} lacks weights, such as {min(report['missing_keys'])}")
    linear = {name for name, module in network.named_modules() if isinstance(module, torch.nn.Linear)}
    for key in sorted(report["unexpected_keys"]):
        owner, _, part = key.rpartition(".")
        # The scales of activations and of a quantised cache have no part in a dequantised model.
        if owner in linear and part not in ("activation_scale", "input_scale", "k_scale", "v_scale"):
            raise KvexpError(f"model {settings.name} has weights that its config.json leaves unused, such as {key}")
    if "eos_token_id" in settings.config.keys() | settings.config.get("text_config", {}).keys():
        network.generation_config.eos_token_id = config.get_text_config().eos_token_id
    return network


def count_weights(config: Any) -> int:
    with torch.device("meta"):
        return _auto_class(config.model_type).from_config(copy.deepcopy(config)).num_parameters()


def _auto_class(model_type: str) -> Any:
    import transformers
    from transformers.models.auto import modeling_auto

    if model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForCausalLM
    if model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return None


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
