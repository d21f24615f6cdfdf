"""Recorded steps against steps that run as they are. Without CUDA, a graph is a list of operators."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kvexp.engine.decode import Decoder
from kvexp.engine.sequence import Sequence
from kvexp.models import graphs
from kvexp.models.model import Model
from tests.engine.caches import finish, pressed, random_masks, shared, tokens
from tests.support.families import FAMILIES
from tests.support.models import save_model
from tests.support.runs import DEVICE, Lab


class ListedGraph(TorchDispatchMode):
    """Like CUDA's, it reads and writes the very tensors that it was recorded with."""

    def capture_begin(self, pool, capture_error_mode):
        self.operators = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def pool(self):
        return None

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if not function.is_view:
            self.operators.append((function, arguments, options or {}, result))
        return result

    def replay(self):
        for function, arguments, options, result in self.operators:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*arguments, **options)), strict=True):
                old.copy_(new)


class WaitingRefused(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero"):
            raise RuntimeError("called a synchronizing CUDA operation")
        return function(*arguments, **options or {})


@pytest.fixture(autouse=True)
def recordable(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(torch.cuda, "CUDAGraph", ListedGraph)
        monkeypatch.setattr(graphs, "_aside", nullcontext)
        monkeypatch.setattr(graphs, "_waiting_refused", WaitingRefused)
        own = property(lambda model: model.loaded(graphs.Graphs, lambda: graphs.Graphs(model.decoder)))
        monkeypatch.setattr(Model, "graphs", own)


def answers(model, lengths=(3, 6, 9, 12, 12)):
    """The batch shrinks, so that it passes through several sizes and fills few of them."""
    cache = shared(model, tokens(70), [random_masks(model, 70, 0)])
    sequences = [Sequence(cache, 0, tokens(2, n), length) for n, length in enumerate(lengths)]
    decoder = Decoder(model)
    decoder.drafter = None
    return [sequence.tokens for sequence in finish(model, sequences, decoder)]


def unrecorded(work):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Model, "graphs", None)
        return work()


@pytest.mark.parametrize("family", ["qwen3", "gemma4, shared layers", "granite 4", "ministral3", "phi3 longrope"])
def test_recordings_change_no_token(tmp_path, family):
    short = Lab(save_model(tmp_path, FAMILIES[family][0], **FAMILIES[family][1])).model
    for model in (short, short.for_length(80), short):
        model.end_tokens = frozenset()
        assert answers(model) == unrecorded(lambda model=model: answers(model))
        assert set(model.graphs.recordings) >= {2, 4, 8}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_full_recording_gives_the_same_bits(tiny_folder, dtype):
    model, found = Lab(tiny_folder, dtype=dtype).model, []
    logits, model.end_tokens = model.logits, frozenset()
    model.logits = lambda hidden: found.append(hidden) or logits(hidden)
    answers(model, [5] * 4)
    unrecorded(lambda: answers(model, [5] * 4))
    assert 4 in model.graphs.recordings and torch.equal(torch.cat(found[:5]), torch.cat(found[5:]))


def test_an_evictor_keeps_the_queries_of_earlier_steps(tiny_folder):
    lab, spec = (
        Lab(tiny_folder),
        "decoding_snapkv press.window_size=4 press.compression_interval=5 press.target_size=20",
    )

    def kept():
        sequences = finish(lab.model, [pressed(lab, spec, tokens(40, n), [5, 6], 14) for n in range(3)])
        return [(sequence.tokens, [origins.tolist() for origins in sequence.kept]) for sequence in sequences]

    assert kept() == unrecorded(kept) and lab.model.graphs.recordings


def test_a_later_hook_and_a_replaced_weight_take_effect(tiny_folder):
    model = Lab(tiny_folder).model
    before, layer = answers(model), model.decoder.layers[1]
    with layer.mlp.register_forward_hook(lambda _, __, output: -output):
        assert answers(model) == unrecorded(lambda: answers(model)) != before
    layer.input_layernorm.weight.data = -layer.input_layernorm.weight
    assert answers(model) == unrecorded(lambda: answers(model)) != before


def test_a_network_that_waits_for_the_device_is_not_recorded(tiny_folder):
    model = Lab(tiny_folder).model
    mlp = model.decoder.layers[1].mlp
    mlp.forward = lambda x, forward=mlp.forward: forward(x) if x.sum() > 0 else x
    assert answers(model) == unrecorded(lambda: answers(model)) and not model.graphs.recordings


def test_running_out_of_memory_while_recording_leaves_the_model_usable(tiny_folder):
    model, calls = Lab(tiny_folder).model, []
    expected, mlp = unrecorded(lambda: answers(model)), model.decoder.layers[1].mlp

    def forward(x, forward=mlp.forward):
        calls.append(len(x))
        if calls[-2:] == [8, 8] and calls.count(8) == 2:  # after the rehearsal
            raise torch.OutOfMemoryError
        return forward(x)

    mlp.forward = forward
    with pytest.raises(torch.OutOfMemoryError):
        answers(model)
    assert answers(model) == expected and 8 in model.graphs.recordings
