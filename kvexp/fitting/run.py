"""Fits from start to end: examples, steps, the checkpoint, MLflow."""

import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from kvexp import __version__
from kvexp.config import Settings
from kvexp.engine.check import load_checked
from kvexp.engine.memory import is_out_of_memory
from kvexp.errors import KvexpError
from kvexp.fitting.job import TRAINERS, Job, plan_jobs
from kvexp.fitting.training import Curves, Training
from kvexp.models.model import Model
from kvexp.presses.checkpoint import FIT_RECORD
from kvexp.results.mlflow.fits import log_fit
from kvexp.results.store.database import writing_to
from kvexp.results.store.store import Store

log = logging.getLogger(__name__)

LOCK = ".lock"


class Fitted(NamedTuple):
    job: Job
    curves: Curves
    problem: str | None  # why MLflow is not up to date


def run_fits(grid: Sequence[Settings], console: Console) -> list[Fitted]:
    """Repeating this, or resuming it after a kill, does only what is left."""
    jobs, unfinished = plan_jobs(grid)
    Store(grid[0].output_dir).close()  # `ui` opens a folder that has one
    model, fitted = cache(lambda: load_checked(jobs[0].source)), []
    with _working_in(unfinished):
        steps = {job: unfinished / f"{job.key}.pt" for job in jobs}
        if others := sorted(set(unfinished.glob("*.pt")).difference(steps.values())):
            raise KvexpError(f"fit.to: another fit has stopped there. Repeat its command, or delete {others[0]}")
        due = [job for job in jobs if steps[job].exists() or not (job.record() and job.has_weights)]
        _require_disk(due, unfinished)
        for job in jobs:
            if job not in due and (record := job.record()):
                log.info("%s holds this fit already.", job.folder)
                curves = Curves(**record["curves"])
            else:
                curves = _fit(job, model(), steps[job], console)
            fitted.append(Fitted(job, curves, _track(job, curves, finished=True)))
        for job in jobs:
            shutil.rmtree(unfinished / job.examples_key, ignore_errors=True)
        (unfinished / LOCK).unlink(missing_ok=True)
    with suppress(OSError):  # what another fit has left there stays
        unfinished.rmdir()
    return fitted


@contextmanager
def _working_in(unfinished: Path) -> Iterator[None]:
    with writing_to(unfinished.parent):
        unfinished.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(unfinished / LOCK, timeout=0):
                yield
        except Timeout:
            raise KvexpError(f"another fit is writing to {unfinished.parent}") from None
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise KvexpError("out of memory; lower fit.length, fit.reply_tokens or fit.batch_tokens") from None


def _require_disk(jobs: Sequence[Job], unfinished: Path) -> None:
    needed = 0
    for key, job in {job.examples_key: job for job in jobs}.items():
        n_tokens, n_written = job.style.max_context_tokens or 0, len(list((unfinished / key).glob("*.safetensors")))
        each = TRAINERS[job.method].example_bytes(job.source.architecture, job.recipe, n_tokens)
        needed += each * (len(job.texts) - n_written)
    if needed > (free := shutil.disk_usage(unfinished).free):
        raise KvexpError(
            f"the examples need up to {needed / 2**30:.1f} GiB while the fit runs, and {unfinished.parent} has "
            f"{free / 2**30:.1f} free. Lower fit.contexts, or put fit.to on a larger disk"
        )


def _fit(job: Job, model: Model, saved: Path, console: Console) -> Curves:
    examples, name = saved.parent / job.examples_key, job.settings.press_name
    examples.mkdir(exist_ok=True)
    trainer = TRAINERS[job.method](job.course(model, examples))
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, refresh_per_second=2) as bars:
        reading = bars.add_task("Contexts", total=len(job.texts))
        for done in trainer.prepare():
            bars.advance(reading, done)
        training = Training(trainer, saved)
        curves, n_told = training.curves, len(training.curves.held_out)
        if training.done:
            log.info("%s goes on from step %d.", name, training.done)
        stepping = bars.add_task("Steps", total=trainer.n_steps, completed=training.done)
        for _ in training.steps():
            bars.advance(stepping)
            for step, loss in curves.held_out[n_told:]:
                log.info("%s, step %d: held-out %s %.4f", name, step, trainer.loss_name, loss)
            if n_told < len(curves.held_out):
                n_told = len(curves.held_out)
                _track(job, curves, finished=False)

    # The record comes first, so that no weights are ever without it. The saved steps say that some may be missing.
    record = {"key": job.key, "kvexp": __version__, "fitted_by": job.part.fitted_by, "settings": _settings(job)}
    partial = saved.with_suffix(".json")
    partial.write_text(json.dumps(record | {"loss": trainer.loss_name, "curves": asdict(curves), "marks": job.marks}))
    job.folder.mkdir(exist_ok=True)
    shutil.move(partial, job.folder / FIT_RECORD)
    trainer.save(job.folder)
    saved.unlink()
    return curves


def _settings(job: Job) -> dict[str, Any]:
    """A checkpoint gets shared, so a folder or file goes by its last name alone, and a prompt by whether it is set."""
    model, dataset = job.source.settings, job.settings.dataset
    name, path = model.name if not job.source.is_folder else Path(model.name).name, getattr(dataset, "path", None)
    shown: dict[str, Any] = {"press": job.settings.press_name, "model.name": name}
    shown |= {f"model.{key}": getattr(model, key) for key in ("revision", "dtype", "chat_template")}
    shown |= {"dataset": Path(path).name if path else dataset.name, "truncate": job.style.truncate}
    shown |= {"thinking": job.settings.thinking, "system": bool(job.settings.system)}
    shown |= {f"press.{key}": value for key, value in job.settings.press.model_dump(exclude_none=True).items()}
    recipe = {**job.recipe, "contexts": len(job.texts), "held_out_contexts": job.n_held}
    return shown | {"seed": job.settings.seed} | {f"fit.{key}": value for key, value in recipe.items()}


def _track(job: Job, curves: Curves, finished: bool) -> str | None:
    """A fit goes on without MLflow, which catches up later."""
    settings = job.settings
    try:
        named = {f"loss/{name}": points for name, points in asdict(curves).items()}
        log_fit(settings.output_dir, settings.experiment_name, job.key, _settings(job), named, job.folder, finished)
    except KvexpError as error:
        return str(error)
    return None
