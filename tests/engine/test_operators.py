"""On a GPU a step's time is its number of operators, so that must not grow with the contexts."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from kvexp.engine.decode import Decoder
from tests.engine.caches import pressed, tokens
from tests.support.models import save_model
from tests.support.runs import Lab

N_STEPS = 4
CUT = "press.compression_interval=4 press.target_size=24"
SPECS = [
    "snapkv press.window_size=4",
    "kvzip ratio=0.9",
    f"decoding_knorm {CUT}",
]


class Operators(TorchDispatchMode):
    """Those that launch a kernel. A view does not."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += not function.is_view and function.overloadpacket.__name__ not in ("_unsafe_view", "empty")
        return function(*arguments, **options or {})


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)
    lab = Lab(folder, dtype="bfloat16")
    lab.model.end_tokens = frozenset()
    return lab, folder


def per_step(lab, spec, n_contexts, warm_up=4):
    """The median step, and the mean, in which any cuts count. Contexts differ in length."""
    decoder, counts = Decoder(lab.model), []
    decoder.drafter = None
    decoder.admit([pressed(lab, spec, tokens(90 - n, n), [5, 6], 99) for n in range(n_contexts)])
    for _ in range(warm_up):
        decoder.step()
    for _ in range(N_STEPS):
        with Operators() as operators:
            decoder.step()
        counts.append(operators.count)
    return sorted(counts)[N_STEPS // 2], sum(counts) / N_STEPS


@pytest.fixture(scope="module")
def stock(deep):
    network = AutoModelForCausalLM.from_pretrained(deep[1], dtype=torch.bfloat16)
    counts = []
    for n_tokens in (1, 1 + N_STEPS):
        with Operators() as operators:
            network.generate(torch.tensor([tokens(90)]), max_new_tokens=n_tokens, do_sample=False, eos_token_id=None)
        counts.append(operators.count)
    return (counts[1] - counts[0]) / N_STEPS


@pytest.mark.parametrize("spec", SPECS)
def test_a_step_costs_the_same_for_48_contexts_as_for_one(deep, stock, spec):
    (one, one_with_cuts), (many, many_with_cuts) = (per_step(deep[0], spec, n) for n in (1, 48))
    assert many <= 1.25 * one and many_with_cuts <= 1.25 * one_with_cuts
    assert many <= 1.2 * stock
