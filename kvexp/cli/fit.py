"""`python -m kvexp fit`: train a learned press for a model."""

import re
import shlex

from kvexp.cli.flags import grid_flags
from kvexp.config import CONF
from kvexp.errors import KvexpError, printable

USAGE = """\
usage: python -m kvexp fit press=PRESS fit.to=FOLDER [fit=quick|paper] [model=...] [dataset=...] [fit.key=value ...]

Train fastkvzip, kvzap_linear, kvzap_mlp, restorekv or restorekv_plus, and write a checkpoint for
press.checkpoint=FOLDER. With -m and several presses, each gets a folder inside FOLDER. The default dataset is practice.
Repeating the command resumes it.

Keys under fit, with their defaults:
"""
_OF_RUNS = {"ratio", "budget", "query_aware", "quant", "prefill_chunk", "max_new_tokens", "max_context_tokens"}
_OF_RUNS |= {"sampling", "samples", "history", "fidelity", "recompute", "batch_size", "executor", "experiment"}


def fit(arguments: list[str]) -> None:
    flags, rest = grid_flags(arguments)
    if flags.help:
        print(USAGE, (CONF / "fit" / "quick.yaml").read_text().partition("\n")[2], sep="\n")
        return
    if unused := [key for word in rest if (key := re.split("[.=]", word.lstrip("+~"))[0]) in _OF_RUNS]:
        raise KvexpError(f"a fit takes no {unused[0]}; that is for the runs that use its checkpoint")
    from kvexp.cli.session import attach_terminal
    from kvexp.cli.sweep import compose_grid

    grid = compose_grid(["fit=quick", "dataset=practice", *rest], flags.config_dir, flags.multirun)
    if grid[0].fit is None or grid[0].fit.to is None:
        raise KvexpError("set fit.to=FOLDER, where the checkpoint is written")
    console = attach_terminal()
    from kvexp.fitting.job import TRAINERS
    from kvexp.fitting.run import run_fits

    fitted = run_fits(grid, console)
    for job, curves, _ in fitted:
        loss, baseline, rival = curves.held_out[-1][1], curves.baseline[0][1], TRAINERS[job.method].baseline_name
        verdict = f"The held-out loss is {loss:.4f}, {'below' if loss < baseline else 'NOT BELOW'} the {baseline:.4f}"
        options = [f"press={job.settings.press_name}", f"press.checkpoint={job.folder}"]
        print(printable(f"{verdict} of {rival}. Use: {shlex.join(options)}"))
    if problem := next((each.problem for each in fitted if each.problem), None):
        raise KvexpError(problem)
