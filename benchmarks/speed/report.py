"""Prints a workload's measurements, and holds them against the targets."""

import math

from tabulate import tabulate

from benchmarks.speed.workloads import LEAST_AGREEMENT, Workload


def report(name: str, workload: Workload, job: dict, ours: dict, peer: dict | None) -> bool:
    """Returns whether every target is met."""
    n_rows = sum(map(len, job["contexts"]))
    print(f"\n{name}: {len(workload.cells)} cells, {n_rows} rows, {job['model']}, {job['dtype']} on {job['device']}")
    print(f"kvexp    {ours['seconds']:7.1f} s  {ours['peak_bytes'] / 2**30:.2f} GiB")
    met = True if peer is None else _compare(workload, job, ours, peer)
    if "unshared" in ours:
        print(f"kvexp without batching {ours['unbatched']:.1f} s, and without sharing too {ours['unshared']:.1f} s")
    for way, seconds in ours["interfaces"].items():
        print(f"kvexp through {way}: {seconds:.1f} s")
    phases = [
        (phase, seconds, work and f"{work / seconds / ours['rate']:.0%}")
        for phase, (seconds, work) in ours["phases"].items()
    ]
    print(tabulate(phases, ("phase", "seconds", f"share of {ours['rate'] / 1e9:.0f} GFLOP/s"), floatfmt=".2f"))
    if workload.alone:
        met &= _each_cell(workload, ours, peer)
    return met


def _compare(workload: Workload, job: dict, ours: dict, peer: dict) -> bool:
    seconds = sum(filter(None, peer["seconds"]))
    same = [a == b for pair in zip(ours["answers"], peer["answers"], strict=True) for a, b in _pairs(*pair)]
    speed, memory = seconds / ours["seconds"], ours["peak_bytes"] / peer["peak_bytes"]
    print(f"kvpress  {seconds:7.1f} s  {peer['peak_bytes'] / 2**30:.2f} GiB")
    print(f"{speed:.2f} times the speed, {memory:.2f} times the memory, {sum(same)} of {len(same)} answers identical")
    for (press, ratio), *answers in zip(workload.cells, ours["answers"], peer["answers"], strict=True):
        if rows := [row for row, (a, b) in enumerate(_pairs(*answers)) if a != b]:
            print(f"  {press.split()[0]} at {ratio} differs on rows {rows}")
    target = workload.target if job["device"] == "cpu" else workload.gpu_target
    if target is None:
        return True
    met = speed >= target and memory <= workload.most_memory and sum(same) >= LEAST_AGREEMENT * len(same)
    met &= job["device"] != "cpu" or ours["peak_bytes"] <= workload.most_bytes
    limit = f", at most {workload.most_memory} times the memory" * math.isfinite(workload.most_memory)
    limit += f", at most {workload.most_bytes / 2**30} GiB" * math.isfinite(workload.most_bytes)
    print(f"Target: {target} times the speed{limit}, {LEAST_AGREEMENT:.0%} identical. {'Met' if met else 'MISSED'}.")
    return met


def _each_cell(workload: Workload, ours: dict, peer: dict | None) -> bool:
    lines = []
    for number, (press, _) in enumerate(workload.cells):
        own, theirs = ours["alone"][number], peer and peer["seconds"][number]
        same = theirs and ours["answers"][number] == peer["answers"][number]
        lines.append((press.split()[0], own, theirs, theirs and theirs / own, same))
    lines.sort(key=lambda line: line[3] or 0)
    print(tabulate(lines, ("alone", "kvexp", "kvpress", "times", "same answers"), floatfmt=".2f"))
    return all(line[3] is None or line[3] >= 1 for line in lines)


def _pairs(ours: list[str], theirs: list[str] | None) -> list[tuple[str, str]]:
    return [] if theirs is None else list(zip(ours, theirs, strict=True))
