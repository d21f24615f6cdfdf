"""kvexp's side: from rows to scored answers on a loaded model, which is what kvpress's pipeline is timed on."""

import json
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.speed.measures import fastest, peak_bytes, random_network
from kvexp.cli.sweep import compose_grid
from kvexp.data.rows import Row
from kvexp.engine import drafts
from kvexp.models.linear import product
from kvexp.models.model import Model
from kvexp.models.source import Source
from kvexp.presses import ContextScorer
from kvexp.presses.scorers import KVzip
from kvexp.results.store.records import SHARED_PHASES, Result
from kvexp.runner.cells import Cell
from kvexp.runner.tasks import Outcome, Task
from kvexp.runner.worker import Worker


class Bench:
    def __init__(self, job: dict) -> None:
        common = [f"model.name={job['model']}", f"model.device={job['device']}", f"model.dtype={job['dtype']}"]
        grid = [compose_grid([*common, *cell], [], multirun=False)[0] for cell in job["kvexp"]]
        self.source = Source(grid[0].model, job["device"])
        self.cells = [Cell.of(settings).on(self.source.settings, self.source.architecture) for settings in grid]
        self.contexts = [[_row(fields) for fields in rows] for rows in job["contexts"]]
        network = None
        if job["is_random"]:
            network = random_network(job["model"], job["device"], job["dtype"])
            drafts.LONGEST = 0  # such a model soon repeats itself, which drafts would turn into speed
        self.model, self.repeats = self.source.load(network), job["repeats"]
        self.run(self.cells, [[_row(job["warm_up"])]])  # this loads checkpoints too

    def run(self, cells: list[Cell], contexts: list[list[Row]]) -> tuple[float, list[list[Result]]]:
        """Seconds, and results `[cell][row]`."""

        def answer() -> list[Outcome]:
            jobs = ([Task(cell.key, row) for row in rows for cell in cells] for rows in contexts)
            return [outcome for some in Worker(self.model, self.source.prompter, cells).run(jobs) for outcome in some]

        seconds, outcomes = fastest(answer, self.repeats)
        if errors := [outcome.error for outcome in outcomes if outcome.error]:
            sys.exit(errors[0])
        found = {(outcome.cell_key, outcome.row_key): outcome.result for outcome in outcomes}
        return seconds, [[found[cell.key, row.key] for rows in contexts for row in rows] for cell in cells]

    def unbatched(self, cells: list[Cell]) -> float:
        single = [replace(cell, settings=cell.settings.model_copy(update={"batch_size": 1})) for cell in cells]
        return self.run(single, self.contexts)[0]

    def phases(self, results: list[list[Result]]) -> dict[str, tuple[float, float | None]]:
        """Each phase's seconds, and the floating-point operations that it cannot do without."""
        seconds: Counter[str] = Counter()
        for per_row in zip(*results, strict=True):
            for phase in per_row[0].seconds:
                seconds[phase] += (max if phase in SHARED_PHASES else sum)(r.seconds[phase] for r in per_row)
        shape, decoder = self.model.architecture, self.model.decoder
        n_layers, pair = len(shape.windows), 4 * shape.group * shape.head_dim  # a key and a value, for one token
        linears = [m for m in decoder.layers[0].modules() if isinstance(m, torch.nn.Linear)]
        layer = 2 * sum(m.in_features * m.out_features for m in linears)
        head = 2 * decoder.embed_tokens.weight.numel()
        work: Counter[str] = Counter()
        replays = {cell.press.scorer for cell in self.cells if isinstance(cell.press.scorer, ContextScorer)}
        for rows in self.contexts:
            prompt = self.source.prompter.build(rows[0], self.cells[0].style)
            n, fed = len(prompt.context.tokens), len(prompt.context.tokens) - prompt.n_prefix
            work["prefill"] += (n_layers - 1) * n * (layer + pair * shape.heads * n / 2)  # the last layer is skipped
            if replays == {KVzip()}:
                work["replay"] += (n_layers - 1) * fed * (layer + pair * shape.heads * (n + min(fed, 2048) / 2))
        rows = [row for rows in self.contexts for row in rows]
        for cell, per_cell in zip(self.cells, results, strict=True):
            for row, result in zip(rows, per_cell, strict=True):
                token = n_layers * layer + pair * int(result.kept_per_head.sum())
                work["question"] += len(self.source.prompter.build(row, cell.style).question) * token + head
                work["decode"] += (result.generated_tokens - 1) * (token + head)
        return {phase: (spent, work.get(phase)) for phase, spent in seconds.items() if spent}


def _row(fields: dict) -> Row:
    return Row(**{name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()})


def product_rate(model: Model) -> float:
    """Floating-point operations a second in a large matrix product, by the faster of torch's two routes."""
    x = torch.randn(1, *[2048 if model.device.type == "cpu" else 8192] * 2, dtype=model.dtype, device=model.device)
    times = []
    for multiply in [torch.matmul, product] * 5:
        began = time.perf_counter()
        multiply(x, x)
        model.synchronize()
        times.append(time.perf_counter() - began)
    return 2 * x.shape[1] ** 3 / min(times)


def measure(job: dict) -> dict:
    bench = Bench(job)
    seconds, results = bench.run(bench.cells, bench.contexts)
    measured = {
        "seconds": seconds,
        "answers": [[result.prediction for result in per_cell] for per_cell in results],
        "peak_bytes": peak_bytes(job["device"]),
        "phases": bench.phases(results),
        "rate": product_rate(bench.model),
    }
    if job["alone"]:
        measured["alone"] = [bench.run([cell], bench.contexts)[0] for cell in bench.cells]
    if job["breakdown"]:
        measured["unshared"] = sum(bench.unbatched([cell]) for cell in bench.cells)
        measured["unbatched"] = bench.unbatched(bench.cells)
    return measured


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(measure(json.loads(Path(sys.argv[1]).read_text()))))
