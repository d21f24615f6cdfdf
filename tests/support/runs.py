"""Cells through the real presets, plan and worker, without a store or MLflow."""

import base64
import gc
import random
from functools import cache

import numpy as np
import torch
from omegaconf import OmegaConf

from kvexp.cli.sweep import compose_grid
from kvexp.config import ModelSettings, Settings
from kvexp.data.rows import Row
from kvexp.models.source import Source
from kvexp.presets import choices
from kvexp.presses.press import Press
from kvexp.runner.cells import Cell
from kvexp.runner.tasks import Task
from kvexp.runner.worker import Worker

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # of every `Lab` that names none
PRESETS = choices("press", [])
BARE = "model.chat_template=false"  # so that a context of n bytes has n tokens
SENTENCE = "the mill keeps 12 crates, a rope and 3.14 kg of tar. Rain - at 10:30 - stops work;\nnobody minds"


def text(length, seed=0):
    """Exactly `length` tokens under the byte tokenizer."""
    return " ".join(random.Random(seed).choices(SENTENCE.split(" "), k=length))[:length]


def make_row(context, question="Who?", index=0, max_new_tokens=6, **fields):
    defaults = {"task": "test", "answer_prefix": "", "answers": ("rope",), "metric": "contains"}
    return Row(index=index, context=context, question=question, max_new_tokens=max_new_tokens, **defaults | fields)


@cache
def _preset(press):
    [settings] = compose_grid([f"press={press}"], [], multirun=False)
    return settings


def settings_for(press, *overrides):
    """The real preset, composed once; `overrides` are applied without Hydra, which would take most of a test."""
    preset = _preset(press)
    merged = OmegaConf.merge(preset.model_dump(mode="json", exclude={"dataset"}), OmegaConf.from_dotlist([*overrides]))
    if merged.budget is not None:
        merged.ratio = None
    return Settings(**OmegaConf.to_container(merged), dataset=preset.dataset)


class Lab:
    """A loaded model. A cell is written as on the command line, without `press=`: "snapkv ratio=0.5"."""

    def __init__(self, name, **model_settings):
        self.source = Source(ModelSettings(name=str(name), **model_settings), model_settings.get("device", DEVICE))
        self.model = self.source.load()

    def cell(self, spec):
        settings = settings_for(*spec.split(), "save_masks=true")
        model = self.source.settings.model_copy(update={"chat_template": settings.model.chat_template})
        return Cell.of(settings).on(model, self.source.architecture)

    def worker(self, cells):
        return Worker(self.model, self.source.prompter, cells)

    def outcomes(self, specs, rows, worker=None):
        """`[cell][row]`"""
        cells = [self.cell(spec) for spec in specs]
        jobs = {}
        for row in {row.key: row for row in rows}.values():
            jobs.setdefault(row.context_key, []).extend(Task(key, row) for key in dict.fromkeys(c.key for c in cells))
        batches = (worker or self.worker)(cells).run(iter(jobs.values()))
        found = [((o.cell_key, o.row_key), o) for batch in batches for o in batch if o.is_final]
        by_task = dict(found)
        assert len(found) == len(by_task) == sum(map(len, jobs.values()))
        return [[by_task[cell.key, row.key] for row in rows] for cell in cells]

    def grid(self, specs, rows):
        """Results `[cell][row]`, of a grid in which nothing may fail."""
        outcomes = self.outcomes(specs, rows)
        assert not (errors := [o.error for per_cell in outcomes for o in per_cell if o.error]), errors
        return [[o.result for o in per_cell] for per_cell in outcomes]

    def one(self, spec, row):
        return self.grid([spec], [row])[0][0]

    def prompt(self, spec, row):
        return self.source.prompter.build(row, self.cell(spec).style)


def unpack(keep, shape):
    return np.unpackbits(np.frombuffer(base64.b64decode(keep), np.uint8))[: np.prod(shape)].reshape(shape).astype(bool)


def mask_of(result):
    """`[layer, head, context token]`"""
    return unpack(result.keep, (*result.kept_per_head.shape, result.context_tokens))


def assert_same(first, second, tolerance=1e-3):
    assert first.keep == second.keep
    assert first.prediction == second.prediction
    assert list(first.first_token_logprobs) == list(second.first_token_logprobs)
    np.testing.assert_allclose(*(list(r.first_token_logprobs.values()) for r in (first, second)), atol=tolerance)


def live_bytes():
    """Of every tensor in the process, so that a forgotten reference shows."""
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor and not x.is_mkldnn)
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())


def spy_on_compressions(monkeypatch):
    """A list that collects what every press returns, caches included."""
    found, compress = [], Press.compress
    monkeypatch.setattr(Press, "compress", lambda *given: found.append(compress(*given)) or found[-1])
    return found
