"""kvpress and kvexp, one after the other on the same rows: python -m benchmarks.speed --help"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from transformers import AutoConfig

import kvexp
from benchmarks.speed.measures import fastest, random_network
from benchmarks.speed.report import report
from benchmarks.speed.workloads import HEADLINE, NEW_TOKENS, PEERS, WORKLOADS, Workload
from kvexp.cli.sweep import compose_grid
from kvexp.data.load import load_rows
from kvexp.models.source import Source, local_accelerator
from tests.support.checkpoints import overrides, save_checkpoints
from tests.support.models import byte_tokenizer

ROOT = Path(__file__).resolve().parents[2]
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
PEER_READS = ("context", "question", "answer_prefix", "max_new_tokens")
QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
QWEN3_8B |= {"head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960, "eos_token_id": 0}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=HEADLINE, help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--peer", type=Path, help="the python of kvpress's environment; without it, kvexp runs alone")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or qwen3-8b-shape")
    parser.add_argument("--layers", type=int, default=36, help="of qwen3-8b-shape, whose weights are random")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--contexts", type=int, help="only the first so many of the workload's, on both sides")
    parser.add_argument("--presses", nargs="+", help="only these of the workload's")
    parser.add_argument("--tasks", nargs="+", help="instead of the workload's")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=1, help="take the best of this many times, on both sides")
    parser.add_argument("--native", action="store_true", help="do not hold the two sides to AVX2")
    parser.add_argument("--keep-peer", type=Path, help="a folder that keeps kvpress's side, to time it only once")
    parser.add_argument("--breakdown", action="store_true", help="also time kvexp without batching and sharing")
    parser.add_argument("--interfaces", action="store_true", help="also time the command and kvexp.run, start to end")
    return parser.parse_args()


def random_qwen(folder: Path, n_layers: int) -> str:
    """Without weights: each side draws them on its device, which is far faster than reading 16 GB."""
    AutoConfig.for_model("qwen3", num_hidden_layers=n_layers, dtype="bfloat16", **QWEN3_8B).save_pretrained(folder)
    byte_tokenizer(size=QWEN3_8B["vocab_size"]).save_pretrained(folder)
    return str(folder)


def prepare(workload: Workload, options: argparse.Namespace, folder: Path) -> dict:
    """What both sides are given, with random checkpoints in `folder` for the presses that need one."""
    dataset = [f"dataset.length={options.length}", f"dataset.limit={workload.limit}"]
    dataset += [f"dataset.tasks=[{','.join(workload.tasks)}]", f"model.name={options.model}"]
    [settings] = compose_grid([*dataset, f"model.dtype={options.dtype}"], [], multirun=False)
    source = Source(settings.model, local_accelerator())
    rows = load_rows(settings.dataset, seed=options.seed, count_tokens=lambda text: len(source.prompter.encode(text)))
    if workload.prompts:
        bare = replace(rows[0], question="", answer_prefix="", max_new_tokens=workload.new_tokens)
        rows = [replace(bare, index=index, context=prompt) for index, prompt in enumerate(workload.prompts)]
    else:
        rows = [replace(row, max_new_tokens=NEW_TOKENS[row.task.partition("_")[0]]) for row in rows]
    name, shape = Path(options.model).name, source.config.to_dict()
    needs = overrides(save_checkpoints(folder, shape, name), shape["num_hidden_layers"], name)
    return {
        "model": options.model,
        "is_random": options.is_random,
        "device": source.settings.device,
        "dtype": source.settings.dtype,
        "kvexp": [f"press={press} ratio={r} {needs[press.split()[0]]}".split() for press, r in workload.cells],
        "kvpress": [re.sub(r"\br\b", str(ratio), PEERS[press]) for press, ratio in workload.cells],
        "contexts": [
            [asdict(replace(row, question=f"({n}) " * bool(n) + row.question)) for n in range(workload.questions)]
            for row in rows[: options.contexts]
        ],
        "warm_up": asdict(replace(rows[0], context=rows[0].context[:400], max_new_tokens=2)),
        "alone": workload.alone,
        "breakdown": options.breakdown,
        "repeats": options.repeats,
    }


def run_side(python: Path | str, side: str, job: dict, folder: Path) -> dict:
    given, taken = folder / "job.json", folder / f"{side}.json"
    given.write_text(json.dumps(job))
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    command = [os.path.abspath(python), "-m", f"benchmarks.speed.{side}", given, taken]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    subprocess.run(command, cwd=folder, env=os.environ | quiet | {"PYTHONPATH": path}, check=True)
    return json.loads(taken.read_text())


def run_peer(options: argparse.Namespace, job: dict, folder: Path) -> dict:
    texts = [[row[key] for key in PEER_READS] for rows in job["contexts"] for row in rows]
    model = options.layers if options.is_random else job["model"]  # a random model's folder is new in each run
    decisive = [texts, options.native, model, *(job[key] for key in ("device", "dtype", "kvpress", "repeats"))]
    kept = (options.keep_peer or folder) / f"{hashlib.sha256(json.dumps(decisive).encode()).hexdigest()[:16]}.json"
    if kept.exists():
        print(f"kvpress's side is from an earlier run: {kept}")
    else:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(run_side(options.peer, "peer", job, folder)))
    return json.loads(kept.read_text())


def time_interfaces(workload: Workload, job: dict, folder: Path) -> dict[str, float]:
    """With start-up, store, report and MLflow."""
    rows = folder / "rows.jsonl"
    rows.write_text("\n".join(json.dumps(row | {"answer": row["answers"]}) for same in job["contexts"] for row in same))
    grid = [f"press={','.join(workload.presses)}", f"ratio={','.join(map(str, workload.ratios))}"]
    grid += [f"model.name={job['model']}", "dataset=file", f"dataset.path={rows}"]
    command = [sys.executable, "-m", "kvexp", "-m", *grid, f"output_dir={folder / 'command'}"]
    ways = {
        "the command": lambda: subprocess.run(command, check=True, capture_output=True),
        "the command, repeated": lambda: subprocess.run(command, check=True, capture_output=True),
        "kvexp.run": lambda: kvexp.run(*grid, f"output_dir={folder / 'api'}"),
    }
    return {name: fastest(way, repeats=1)[0] for name, way in ways.items()}  # a repeat would find the store full


def main() -> None:
    options, met = parse(), True
    print(f"python -m benchmarks.speed {shlex.join(sys.argv[1:])}")
    os.environ.update({} if options.native else AVX2)  # for the processes that are timed
    with tempfile.TemporaryDirectory() as temporary:
        options.is_random = options.model == "qwen3-8b-shape"
        if options.is_random:
            options.model = random_qwen(Path(temporary, options.model), options.layers)
        if options.is_random and options.interfaces:
            random_network(options.model, local_accelerator(), "bfloat16").save_pretrained(options.model)
        for name in options.workloads:
            workload, folder = WORKLOADS[name], Path(temporary, name)
            presses = tuple(p for p in workload.presses if not options.presses or p.split()[0] in options.presses)
            workload = replace(workload, presses=presses, tasks=tuple(options.tasks or workload.tasks))
            job = prepare(workload, options, folder)
            peer = run_peer(options, job, folder) if options.peer else None
            ours = run_side(sys.executable, "ours", job, folder)
            ours["interfaces"] = time_interfaces(workload, job, folder) if options.interfaces else {}
            met &= report(name, workload, job, ours, peer)
    sys.exit(not met)


if __name__ == "__main__":
    main()
