"""Random checkpoints for a tiny model, in the published layouts and under the published names."""

import json
from collections import defaultdict
from unittest.mock import patch
from warnings import catch_warnings

import numpy as np
import torch
from safetensors.torch import save_file

from tests.support.models import SHAPE, drawn
from tests.support.runs import text

N_RESTORE = 8
PUBLISHED = {  # by preset, for a model named `tiny`
    "qfilter": "nthngdy/tiny_qfilt",
    "decoding_qfilter": "nthngdy/tiny_qfilt",
    "kvzap_linear": "nvidia/KVzap-linear-tiny",
    "kvzap_mlp": "nvidia/KVzap-mlp-tiny",
    "kvzap_mlp_head": "nvidia/KVzap-mlp-tiny",
    "kvzap_mlp_layer": "nvidia/KVzap-mlp-tiny",
    "merging_kvzap_mlp": "nvidia/KVzap-mlp-tiny",
    "fastkvzip": "Jang-Hyun/Fast-KVzip",
    "restorekv": "higokri/RestoreKV-tiny",
    "restorekv_plus": "higokri/RestoreKV-tiny_plus",
    "expected_attention_stats": "alessiodevoto/exp_att_stats_owner_tiny_kmfoda_booksum_100_1000_4",
}
FOLDERS = PUBLISHED | {"lukv": "lukv", "duo_attention": "duo"}


def overrides(root, n_layers=SHAPE["num_hidden_layers"], name="tiny"):
    needed = {preset: f"press.checkpoint={root / folder.replace('tiny', name)}" for preset, folder in FOLDERS.items()}
    needed["duo_attention_on_the_fly"] = f"press.dataset_name={root / 'chapters'} press.num_samples=3"
    needed["per_layer_snapkv"] = f"press.compression_ratios=[{','.join(map(str, np.linspace(0.2, 0.9, n_layers)))}]"
    return defaultdict(str, needed)


def save_checkpoints(root, shape=SHAPE, name="tiny"):
    n, heads, query_heads = shape["num_hidden_layers"], shape["num_key_value_heads"], shape["num_attention_heads"]
    d, width, group = shape["head_dim"], shape["hidden_size"], query_heads // heads

    def place(preset, file):
        path = root / FOLDERS[preset].replace("tiny", name) / file
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def tensors(seed, shapes, scale=1.0):
        return {key: drawn(seed, key, size, scale) for key, size in shapes.items()}

    def save(preset, config, weights, files=("config.json", "model.safetensors")):
        place(preset, files[0]).write_text(json.dumps(config))
        save_file(weights, place(preset, files[1]), {"format": "pt"})

    save(
        "qfilter", {"num_layers": n, "num_kv_heads": heads, "kv_head_dim": d}, tensors(0, {"q_filters": (n, heads, d)})
    )

    linear = {"weight": (heads, width), "bias": (heads,)}
    mlp = {"0.weight": (16, width), "0.bias": (16,), "2.weight": (heads, 16), "2.bias": (heads,)}
    for preset, inner, shapes in (("kvzap_linear", None, linear), ("kvzap_mlp", 16, mlp)):
        config = {"model_type": "kvzap", "input_dim": width, "output_dim": heads, "n_modules": n, "hidden_dim": inner}
        save(preset, config, tensors(0, {f"layers.{i}.{k}": size for i in range(n) for k, size in shapes.items()}, 0.5))

    roots = drawn(0, "query_cov", (n, query_heads, d, d), 0.3)
    config = {"num_layers": n, "num_heads": query_heads, "head_dim": d, "dataset_name": "kmfoda/booksum", "n_sink": 4}
    config |= {"model_name": name, "num_samples": 100, "sample_seq_len": 1000}
    moments = {"query_mean": drawn(0, "query_mean", (n, query_heads, d)), "query_cov": roots @ roots.mT}
    save("expected_attention_stats", config, moments)

    gate = {"q_proj.weight": (16 * query_heads, width), "q_proj.bias": (16 * query_heads,), "b": (heads, 1, group)}
    gate |= {"k_proj.weight": (16 * heads, width), "k_base": (heads, 1, 16, 16)}
    gate |= {"q_norm.weight": (16,), "k_norm.weight": (16,)}
    stored = {"module": [tensors(i, gate) for i in range(n)], "loss": np.zeros(3)}  # pickled as by NumPy 1
    with (
        patch.object(np.empty(0).__reduce__()[0], "__module__", "numpy.core.multiarray"),
        catch_warnings(action="ignore"),
    ):
        torch.save(stored, place("fastkvzip", f"{name.lower()}/q{group}_dim16_sink16.pt"))

    adapted = {"self_attn.k_proj": (heads * d, width), "self_attn.v_proj": (heads * d, width)}
    adapted |= {"self_attn.o_proj": (width, query_heads * d), "mlp.up_proj": (shape["intermediate_size"], width)}
    for preset in ("restorekv", "restorekv_plus"):
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 4, "lora_dropout": 0.0}
        config["target_modules"] = [module.split(".")[1] for module in adapted]
        shapes = {
            f"base_model.model.model.layers.{i}.{module}.lora_{half}.weight": size
            for i in range(n)
            for module, (rows, columns) in adapted.items()
            for half, size in (("A", (2, columns)), ("B", (rows, 2)))
        }
        save(preset, config, tensors(preset, shapes, 0.2), ("adapter_config.json", "adapter_model.safetensors"))
        embeddings = tensors(preset, {"restore_embeddings": (N_RESTORE, width)})
        save_file(embeddings, place(preset, "restore_embeddings.safetensors"))

    removed = torch.arange(1, 100)[:, None, None] / 100 + drawn(0, "lukv", (99, n, heads), 0.15)
    np.save(place("lukv", "curve.npy"), removed.numpy())
    place("duo_attention", "config.json").write_text(json.dumps({"sink_size": 4, "recent_size": 16}))
    np.savetxt(
        place("duo_attention", "full_attention_heads.tsv"), drawn(0, "duo", (n, heads)).sigmoid(), delimiter="\t"
    )
    (root / "chapters").mkdir()
    chapters = (json.dumps({"chapter": text(80 + i, seed=i)}) for i in range(60))
    (root / "chapters" / "train.jsonl").write_text("\n".join(chapters))
    return root
