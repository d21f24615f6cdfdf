"""One document and five questions, beside kvpress's pipeline: python -m benchmarks.document --peer PYTHON

Each side prefills, compresses and answers on a model that is loaded already.
"""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import kvexp
from benchmarks.speed.__main__ import AVX2, prepare, run_side
from benchmarks.speed.measures import fastest
from benchmarks.speed.workloads import Workload

WORKLOAD = Workload(presses=("snapkv", "kvzip"), tasks=("niah_multikey_1",), questions=5)


def ours(job: dict) -> dict[tuple[str, bool], tuple[float, list[str]]]:
    """Seconds and answers, by press and by whether the questions come as a list."""
    model, [rows] = kvexp.load(job["model"], dtype=job["dtype"]), job["contexts"]
    model.prefill(job["warm_up"]["context"]).ask("Who?", max_new_tokens=2)

    def answer(press: str, as_list: bool) -> list[str]:
        small = model.prefill(rows[0]["context"]).compress(press, ratio=WORKLOAD.ratios[0])
        ask = partial(small.ask, max_new_tokens=rows[0]["max_new_tokens"], answer_prefix=rows[0]["answer_prefix"])
        questions = [row["question"] for row in rows]
        return list(map(str, ask(questions) if as_list else map(ask, questions)))

    ways = [(press, as_list) for press in WORKLOAD.presses for as_list in (True, False)]
    return {way: fastest(partial(answer, *way), job["repeats"]) for way in ways}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.document", description=__doc__)
    parser.add_argument("--peer", type=Path, required=True, help="the python of kvpress's environment")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=1, help="take the best of this many times, on both sides")
    parser.add_argument("--native", action="store_true", help="do not hold the two sides to AVX2")
    parser.set_defaults(seed=0, breakdown=False)
    options = parser.parse_args()
    os.environ.update({} if options.native else AVX2)  # for the processes that are timed
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        job = prepare(WORKLOAD, options, Path(folder))
        peer = run_side(options.peer, "peer", job, Path(folder))
        if None in peer["answers"]:
            sys.exit("kvpress refused this model or document")
        timed = pool.submit(ours, job).result()
    theirs = dict(zip(WORKLOAD.presses, zip(peer["seconds"], peer["answers"], strict=True), strict=True))
    for (press, as_list), (seconds, answers) in timed.items():
        peer_seconds, peer_answers = theirs[press]
        same = sum(a == b for a, b in zip(answers, peer_answers, strict=True))
        print(
            f"{press:7}{'as a list' if as_list else 'one by one':11}{seconds:6.1f} s, kvpress {peer_seconds:6.1f} s: "
            f"{peer_seconds / seconds:4.1f} times its speed, {same} of {len(answers)} answers identical"
        )
    sys.exit(any(seconds >= theirs[press][0] for (press, _), (seconds, _) in timed.items()))


if __name__ == "__main__":
    main()
