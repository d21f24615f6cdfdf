"""Records `tiny.json`: what kvpress keeps and answers on the tests' tiny model and random checkpoints.

    python -m tests.reference.record <the python of an environment with kvpress and peft>

The cases are in the file itself. To add one, give its `cell` and its `kvpress` expression, and run this.
No token of the context occurs twice, because the first layer's scores would tie, and kvpress breaks ties at random.
"""

import base64
import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

RECORD = Path(__file__).with_name("tiny.json").resolve()
NAME = "owner/tiny"


def run(case, row):
    """The prediction, the first token's log-probabilities, and each layer's keys and mask before the question."""
    import kvpress

    from benchmarks.speed.peer import ask, fit_mask, load

    pipe, press = load(NAME, case["kvpress"]), eval(case["kvpress"], vars(kvpress))
    layers, logits, answer = [], [], pipe.generate_answer

    def watched(cache, **given):
        for block, layer in zip(pipe.model.model.layers, cache.layers, strict=True):
            visible = torch.ones(layer.keys.shape[:3], dtype=torch.bool)
            if getattr(block.self_attn, "masked_key_indices", None) is not None:
                visible[tuple(block.self_attn.masked_key_indices)] = False
            layers.append((layer.keys[0].clone(), visible[0]))
            block.self_attn.register_forward_pre_hook(fit_mask, with_kwargs=True)
        pipe.model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0, -1]))
        return answer(cache=cache, **given)

    # CAM's draws: merge where the chance is above one half.
    with patch.object(pipe, "generate_answer", watched), patch("torch.bernoulli", lambda p: (p > 0.5).to(p.dtype)):
        [prediction] = ask(pipe, press, [row], "query_aware=true" in case["cell"])
    return prediction, logits[0].log_softmax(-1), layers


def record():
    import kvpress

    from benchmarks.speed.peer import use_local_checkpoints

    use_local_checkpoints(NAME)
    # kvpress hides pairs behind keys that random queries can still see, so `fit_mask` does it instead.
    kvpress.attention_patch.search_hyperplane = lambda queries: torch.zeros_like(queries[:, 0])
    stored = json.loads(RECORD.read_text())
    whole = run({"cell": "", "kvpress": "None"}, stored["row"])[2]
    for case in stored["cases"]:
        prediction, logprobs, layers = run(case, stored["row"])
        best = logprobs.topk(5)
        # A token is kept if its key is still there, unless the press has altered the keys or the prompt.
        keep = np.stack(
            [
                (torch.isclose(old[:, :, None], keys[:, None], atol=1e-4).all(-1) & visible[:, None]).any(-1)
                for (old, _), (keys, visible) in zip(whole, layers, strict=True)
            ]
        )
        comparable = not any(word in case["cell"] for word in ("think", "finch", "query_aware", "cam_", "decoding"))
        case["kept_per_head"] = [visible.sum(1).tolist() for _, visible in layers]
        case["keep"] = base64.b64encode(np.packbits(keep)).decode() if comparable else None
        case["prediction"] = prediction
        case["first_token_logprobs"] = {i: round(p, 5) for i, p in zip(best[1].tolist(), best[0].tolist(), strict=True)}
    head = json.dumps({"kvpress": version(kvpress.__name__), "row": stored["row"]}, ensure_ascii=False)[:-1]
    RECORD.write_text(head + ', "cases": [\n' + ",\n".join(map(json.dumps, stored["cases"])) + "\n]}\n")


def main(peer):
    from tests.support.checkpoints import save_checkpoints
    from tests.support.models import save_model

    with tempfile.TemporaryDirectory() as folder:
        save_model(save_checkpoints(Path(folder)) / NAME, characters=json.loads(RECORD.read_text())["row"]["context"])
        subprocess.check_call(
            [peer, RECORD.with_name("record.py")],
            cwd=folder,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(RECORD.parents[2])},
        )


if __name__ == "__main__":
    main(sys.argv[1]) if sys.argv[1:] else record()
