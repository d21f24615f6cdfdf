"""What quantisers add to a grid, and one FP8 run beside transformers' QuantizedCache: python -m benchmarks.quantised"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.speed.__main__ import AVX2, prepare
from benchmarks.speed.measures import fastest
from benchmarks.speed.ours import Bench
from benchmarks.speed.workloads import Workload
from kvexp.results.store.records import SHARED_PHASES
from kvexp.runner.cells import Cell

WORKLOAD = Workload(presses=("no_press", "snapkv", "kvzip"), ratios=(0.5, 0.875), tasks=("niah_multikey_1", "vt"))
QUANTS = "none", "fp8", "kivi4", "turboquant4"
MOST_COST = 1.5


def timed(bench: Bench, cells: list[Cell]) -> tuple[float, float, Counter[str]]:
    """Seconds, those outside the prefills and replays, and how many passes the two took."""
    passes, run = Counter[str](), bench.model.run

    def counting(inputs: torch.Tensor, positions: torch.Tensor, *rest: Any) -> object:
        if inputs.shape[1] > 1:  # in a batch of answers, each token is a sequence of its own
            passes["replays" if positions[0, 0] else "prefills"] += 1
        return run(inputs, positions, *rest)

    vars(bench.model)["run"] = counting
    seconds, results = bench.run(cells, bench.contexts)
    del vars(bench.model)["run"]
    rows = list(zip(*results, strict=True))
    shared = sum(max(result.seconds[phase] for result in row) for row in rows for phase in SHARED_PHASES)
    return seconds, seconds - shared, passes


def grid_holds(bench: Bench) -> bool:
    by_quant = {name: [cell for cell in bench.cells if cell.settings.quant.name == name] for name in QUANTS}
    bench.run(by_quant["none"], bench.contexts)  # the first run at a length builds kernels
    plain, plain_own, plain_passes = timed(bench, by_quant["none"])
    print(f"{len(by_quant['none'])} plain cells: {plain:.1f} s, {plain_own:.1f} s their own; {dict(plain_passes)}")
    costs = []
    for name in QUANTS[1:]:
        seconds, own, _ = timed(bench, by_quant[name])
        costs.append(seconds / plain)
        print(f"the same with quant={name}: {costs[-1]:.2f} times that, and {own / plain_own:.2f} times their own")
    seconds, _, passes = timed(bench, bench.cells)
    added = (seconds - plain) / (len(QUANTS) - 1)
    print(f"all {len(bench.cells)} cells: {seconds:.1f} s; {dict(passes)}")
    print(f"an added cell costs {added / plain:.2f} times a plain one, and {added / plain_own:.2f} times its own part")
    return passes == plain_passes and max(*costs, added / plain) <= MOST_COST


def run_holds(bench: Bench, job: dict) -> bool:
    """transformers' other backends need packages of their own, and are not KIVI."""
    [cell] = (c for c in bench.cells if (c.settings.press_name, c.settings.quant.name) == ("no_press", "fp8"))
    seconds, [results] = bench.run([cell], bench.contexts)
    prompter = bench.source.prompter
    network = AutoModelForCausalLM.from_pretrained(job["model"], dtype=job["dtype"]).to(job["device"])

    def generate(tokens: tuple[int, ...], count: int) -> str:
        options = {"cache_implementation": "quantized", "cache_config": {"backend": "fp8"}, "do_sample": False}
        output = network.generate(torch.tensor([tokens], device=job["device"]), max_new_tokens=count, **options)
        return prompter.decode(output[0, len(tokens) :].tolist())

    prompts = [prompter.build(row, cell.style) for rows in bench.contexts for row in rows]
    generate(prompts[0].context.tokens[:100], 2)
    theirs, answers = fastest(lambda: [generate(p.context.tokens + p.question, p.max_new_tokens) for p in prompts], 1)
    same = sum(result.prediction == answer for result, answer in zip(results, answers, strict=True))
    print(
        f"no_press quant=fp8 alone: {seconds:.1f} s; QuantizedCache: {theirs:.1f} s, {theirs / seconds:.1f} times that"
    )
    print(f"{same} of {len(answers)} answers are identical; there, the question reads the exact context")
    return seconds < theirs


def measure(job: dict) -> bool:
    bench = Bench(job | {"kvexp": [[*cell, f"quant={name}"] for name in QUANTS for cell in job["kvexp"]]})
    return all([grid_holds(bench), run_holds(bench, job)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantised", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--native", action="store_true", help="do not hold the two sides to AVX2")
    parser.set_defaults(seed=0, breakdown=False, repeats=1)
    options = parser.parse_args()
    os.environ.update({} if options.native else AVX2)  # for the process that is timed
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        sys.exit(not pool.submit(measure, prepare(WORKLOAD, options, Path(folder))).result())


if __name__ == "__main__":
    main()
