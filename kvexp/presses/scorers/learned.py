"""Scorers that are small trained networks."""

from collections.abc import Mapping, Sequence
from os.path import abspath
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import gelu, linear, rms_norm

from kvexp.engine.layer import Layer
from kvexp.errors import KvexpError, MeaninglessCell
from kvexp.models.architecture import Architecture
from kvexp.presses.budget import recent_window
from kvexp.presses.checkpoint import Checkpointed, by_layer, short_name
from kvexp.presses.component import Natural, Share
from kvexp.presses.scorers.base import Protected, Scorer

GATE = 16  # FastKVzip's channels, and its number of base keys
LONG_CONTEXT = 32000  # from here on, FastKVzip's window has a fixed size


def _stacked(per_layer: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([tensors[name] for tensors in per_layer]) for name in per_layer[0]}


def kvzap_scores(hidden: Tensor, w: Mapping[str, Tensor]) -> Tensor:
    """`[token, head]`, from one layer's weights."""
    if "weight" in w:
        return linear(hidden, w["weight"], w["bias"])
    return linear(gelu(linear(hidden, w["0.weight"], w["0.bias"])), w["2.weight"], w["2.bias"])


def gate_scores(hidden: Tensor, native: Mapping[str, Tensor], exact: Mapping[str, Tensor]) -> Tensor:
    """`[token, head]`, from one layer's weights in the type of `hidden` and in float32."""
    shape = len(hidden), len(exact["b"]), -1, GATE

    def normed(projected: Tensor, name: str) -> Tensor:
        return rms_norm(projected.float().view(shape), (GATE,), exact[name], 1e-6)

    queries = normed(linear(hidden, native["q_proj.weight"], native["q_proj.bias"]), "q_norm.weight") / GATE**0.5
    keys = normed(linear(hidden, native["k_proj.weight"]), "k_norm.weight")
    own = (queries * keys).sum(-1) + exact["b"][:, 0]  # [token, head, group]
    others = torch.einsum("thgc,hjc->thgj", queries, exact["k_base"][:, 0])
    return torch.sigmoid(own - others.logsumexp(-1)).mean(-1)


def kvzap_shapes(architecture: Architecture, inner: int | None) -> dict[str, tuple[int, ...]]:
    heads, width = architecture.heads, architecture.width
    if inner is None:
        return {"weight": (heads, width), "bias": (heads,)}
    return {"0.weight": (inner, width), "0.bias": (inner,), "2.weight": (heads, inner), "2.bias": (heads,)}


def gate_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    heads, group, width = architecture.heads, architecture.group, architecture.width
    return {
        "q_proj.weight": (GATE * heads * group, width),
        "q_proj.bias": (GATE * heads * group,),
        "k_proj.weight": (GATE * heads, width),
        "q_norm.weight": (GATE,),
        "k_norm.weight": (GATE,),
        "k_base": (heads, 1, GATE, GATE),
        "b": (heads, 1, group),
    }


class QFilter(Scorer, Checkpointed):
    """https://arxiv.org/abs/2503.02812"""

    reads = "cache"

    def published(self, architecture: Architecture) -> str:
        name = short_name(architecture)
        return f"nthngdy/{name if name == 'Meta-Llama-3.1-405B' else name.replace('Meta-Llama', 'Llama')}_qfilt"

    def read(self, folder: Path, architecture: Architecture) -> dict[str, Tensor]:
        shape = architecture.heads, architecture.head_dim
        return by_layer(load_file(folder / "model.safetensors"), {"q_filters": shape}, architecture)

    def score(self, layer: Layer) -> Tensor:
        return -(layer.keys.float() @ self.weights(layer)["q_filters"][layer.heads, :, None])[..., 0]


class KVzap(Scorer, Checkpointed):
    """https://arxiv.org/abs/2601.07891. Estimates the logarithm of the KVzip+ score."""

    reads = "hidden"
    model_type: Literal["linear", "mlp"] = "mlp"

    @property
    def fitted_by(self) -> str:
        return f"kvzap_{self.model_type}"

    def published(self, architecture: Architecture) -> str:
        return f"nvidia/KVzap-{self.model_type}-{short_name(architecture)}"

    def read(self, folder: Path, architecture: Architecture) -> dict[str, Tensor]:
        layers: dict[int, dict[str, Tensor]] = {}
        for key, tensor in load_file(folder / "model.safetensors").items():
            _, number, name = key.split(".", 2)
            layers.setdefault(int(number), {})[name] = tensor
        tensors = _stacked([layers[number] for number in range(len(layers))])
        if ("weight" in tensors) != (self.model_type == "linear"):
            raise KvexpError(f"its model_type is not {self.model_type}")
        inner = None if self.model_type == "linear" else tensors["0.bias"].shape[1]
        return by_layer(tensors, kvzap_shapes(architecture, inner), architecture)

    def score(self, layer: Layer) -> Tensor:
        return kvzap_scores(layer.hidden, self.weights(layer, layer.hidden.dtype)).T


class FastKVzip(Scorer, Checkpointed):
    """https://arxiv.org/abs/2601.17668. A gate compares each token's own key with learned base keys."""

    reads = "hidden"
    n_sink: Natural = 4
    window_size: Natural = 4096
    window_ratio: Share = 0.02

    @property
    def fitted_by(self) -> str:
        return "fastkvzip"

    def files(self, architecture: Architecture) -> Sequence[str]:
        name = f"q{architecture.group}_dim{GATE}_sink{GATE}.pt"
        return f"{Path(abspath(architecture.name)).name.lower()}/{name}", name

    def published(self, architecture: Architecture) -> str:
        short_name(architecture)  # one repository holds every model's gates, by that name
        return "Jang-Hyun/Fast-KVzip"

    def read(self, folder: Path, architecture: Architecture) -> dict[str, Tensor]:
        names = self.files(architecture)
        path = next((folder / name for name in names if (folder / name).is_file()), None)
        if path is None:
            # The published repository has a folder for each model that gates were trained for.
            raise (KvexpError if self.given else MeaninglessCell)(f"it has no file {names[0]}")
        with torch.serialization.safe_globals(_numpy_globals()):
            gates = torch.load(path, map_location="cpu", weights_only=True)["module"]
        return by_layer(_stacked(gates), gate_shapes(architecture), architecture)

    def score(self, layer: Layer) -> Tensor:
        return gate_scores(layer.hidden, self.weights(layer, layer.hidden.dtype), self.weights(layer)).T

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        if n_tokens >= LONG_CONTEXT:
            return Protected(self.n_sink, self.window_size)
        window, floored = recent_window(n_tokens, self.window_ratio)
        return Protected(self.n_sink, window, ("window",) if floored else ())


def _numpy_globals() -> list[Any]:
    """What a weights-only load needs for NumPy's arrays and numbers, under NumPy 1's names too."""
    makers = np.empty(0).__reduce__()[0], np.float32().__reduce__()[0]
    old = [(maker, f"numpy.core.multiarray.{maker.__name__}") for maker in makers]  # type: ignore[union-attr]
    return [*makers, *old, np.ndarray, np.dtype, *(type(np.dtype(code)) for code in "?bhilBefd")]
