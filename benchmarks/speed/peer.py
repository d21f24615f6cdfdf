"""kvpress's side. Runs in an environment of its own, and imports nothing of kvexp."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import datasets
import kvpress
import torch
from kvpress.presses import duo_attention_press, fastkvzip_press, lukv_press, restorekv_press
from transformers import pipeline

from benchmarks.speed.measures import fastest, peak_bytes, random_network

# These leave layers of unequal length, which kvpress can run only under flash attention or with `fit_mask`.
UNEVEN = ("PyramidKV", "KVComposePress(True", "SimLayerKV", "PerLayer")


def use_local_checkpoints(model: str) -> None:
    """Point kvpress's downloads at the working directory."""

    def get(url: str) -> Mock:
        content = Path("lukv" if url.endswith(".npy") else "duo", Path(url).name).read_bytes()
        return Mock(content=content, text=content.decode(errors="ignore"), json=partial(json.loads, content))

    for module in (fastkvzip_press, restorekv_press):
        module.hf_hub_download = lambda repo_id, filename, **_: f"{repo_id}/{filename}"
    lukv_press.requests = duo_attention_press.requests = Mock(get=get)
    lukv_press.BUDGET_CURVE_URLS[model, "ExpectedAttentionPress"] = "curve.npy"
    duo_attention_press.PATTERNS_DICT[model] = "duo"
    duo_attention_press.load_dataset = lambda _, split: datasets.load_dataset("chapters", split=split)


def fit_mask(module: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
    """A hook that gives an attention block a mask of its own cache's length, which also hides its evicted pairs."""
    fed, n_held = kwargs["hidden_states"], kwargs["past_key_values"].get_seq_length(module.layer_idx)
    if not n_held:
        return None
    shape = 1, module.config.num_key_value_heads, fed.shape[1], n_held + fed.shape[1]
    mask = fed.new_full(shape, -torch.inf).triu(n_held + 1)
    if getattr(module, "masked_key_indices", None) is not None:
        _, heads, slots = module.masked_key_indices
        mask[0, heads, :, slots] = -torch.inf
    return args, kwargs | {"attention_mask": mask.repeat_interleave(module.num_key_value_groups, 1)}


def load(model: str, expression: str, is_random: bool = False, **options: Any) -> Any:
    attention = {"attn_implementation": "eager" if "Observed" in expression else "sdpa"}
    if is_random:
        options |= {"model": random_network(model, **options, **attention), "tokenizer": model}
    return pipeline("kv-press-text-generation", model_kwargs=attention, **{"model": model} | options)


def ask(pipe: Any, press: Any, rows: list[dict], query_aware: bool = False) -> list[str]:
    """The answers to rows that share a context."""
    first = rows[0]
    context, questions = first["context"], [row["question"] for row in rows]
    if isinstance(press, kvpress.FinchPress):
        press.update_model_and_tokenizer(pipe.model, pipe.tokenizer)
        context, query_aware = context + press.delimiter_token, True
    if query_aware:
        [question] = questions
        context, questions = context + question, [""]
    given = {"answer_prefix": first.get("answer_prefix", ""), "max_new_tokens": first["max_new_tokens"]}
    return pipe(context, questions=questions, press=press, **given)["answers"]


def ask_all(pipe: Any, press: Any, contexts: list[list[dict]]) -> list[str]:
    return [answer for rows in contexts for answer in ask(pipe, press, rows)]


def measure(job: dict) -> dict:
    use_local_checkpoints(job["model"])
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new length, and so at every step
    pipe, seconds, answers = None, [], []
    for expression in job["kvpress"]:
        alters_model = any(name in expression for name in (*UNEVEN, "KVCompose", "Observed", "Finch", "Restore"))
        if pipe is None or alters_model:
            pipe = load(job["model"], expression, job["is_random"], device=job["device"], dtype=job["dtype"])
            ask(pipe, None, [job["warm_up"]])
        if any(name in expression for name in UNEVEN):
            for block in pipe.model.model.layers:
                block.self_attn.register_forward_pre_hook(fit_mask, with_kwargs=True)
        press = eval(expression, vars(kvpress))
        if hasattr(press, "post_init_from_model"):
            press.post_init_from_model(pipe.model)  # loading a checkpoint is start-up
        try:
            spent, found = fastest(partial(ask_all, pipe, press, job["contexts"]), job["repeats"])
            answers.append(found)
            seconds.append(spent)
        except Exception as error:  # kvpress refuses some presses on some inputs
            print(f"kvpress: {expression} raised {error!r}", file=sys.stderr)
            answers.append(None)
            seconds.append(None)
        pipe = None if alters_model else pipe
    return {"seconds": seconds, "answers": answers, "peak_bytes": peak_bytes(job["device"])}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(measure(json.loads(Path(sys.argv[1]).read_text()))))
