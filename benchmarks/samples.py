"""Sixteen samples of one problem, beside the stock model's `generate`: python -m benchmarks.samples

Neither side may stop early, so both generate the same number of tokens.
"""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from transformers import AutoModelForCausalLM, AutoTokenizer

import kvexp
from benchmarks.speed.__main__ import AVX2
from benchmarks.speed.measures import fastest
from kvexp.models.source import local_accelerator

N_SAMPLES, LEAST_SPEEDUP = 16, 6
SAMPLING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
PROBLEM = (
    "A ferry crosses a river in 12 minutes with the current and in 20 minutes against it. It makes round trips from "
    "6:00 until 18:00, and waits 4 minutes at each bank. On every third crossing it carries a cart, which adds a "
    "quarter to the time. How many crossings does it finish? Reason step by step, and put the answer in \\boxed{}."
)


def ours(name: str, n_tokens: int) -> float:
    model = kvexp.load(name)
    model.engine.end_tokens = frozenset()

    def answer(n_tokens: int) -> list:
        return model.prefill("").ask(PROBLEM, n_tokens, samples=N_SAMPLES, **SAMPLING)

    answer(2)
    seconds, answers = fastest(partial(answer, n_tokens), 1)
    assert [len(answer.token_ids) for answer in answers] == [n_tokens] * N_SAMPLES
    return seconds


def stock(name: str, n_tokens: int) -> tuple[float, float]:
    """Seconds for a call for each sample, and for one call for all."""
    device = local_accelerator()
    network = AutoModelForCausalLM.from_pretrained(name, dtype="float32" if device == "cpu" else "auto").to(device)
    messages = [{"role": "user", "content": PROBLEM}]
    prompt = AutoTokenizer.from_pretrained(name).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )

    def generate(n_tokens: int, n_samples: int) -> list:
        lengths = {"min_new_tokens": n_tokens, "max_new_tokens": n_tokens, "num_return_sequences": n_samples}
        return network.generate(**prompt.to(device), do_sample=True, **SAMPLING, **lengths).tolist()

    generate(2, 1)
    singly, _ = fastest(lambda: [generate(n_tokens, 1) for _ in range(N_SAMPLES)], 1)
    return singly, fastest(partial(generate, n_tokens, N_SAMPLES), 1)[0]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.samples", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=128, help="of each sample")
    parser.add_argument("--native", action="store_true", help="do not hold the two sides to AVX2")
    options = parser.parse_args()
    os.environ.update({} if options.native else AVX2)  # for the processes that are timed
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        seconds, (singly, together) = (
            pool.submit(side, options.model, options.tokens).result() for side in (ours, stock)
        )
    print(f"kvexp, {N_SAMPLES} samples of {options.tokens} tokens: {seconds:.1f} s")
    print(
        f"{N_SAMPLES} calls of generate: {singly:.1f} s, {singly / seconds:.1f} times as long (target {LEAST_SPEEDUP})"
    )
    print(f"one call with num_return_sequences: {together:.1f} s, {together / seconds:.1f} times as long (target 1)")
    sys.exit(singly < LEAST_SPEEDUP * seconds or together <= seconds)


if __name__ == "__main__":
    main()
