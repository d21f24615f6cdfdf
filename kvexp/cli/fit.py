"""`python -m kvexp fit`: train a learned press for a model."""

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


def fit(arguments: list[str]) -> None:
    flags, rest = grid_flags(arguments)
    if flags.help:
        print(USAGE, (CONF / "fit" / "quick.yaml").read_text().partition("\n")[2], sep="\n")
        return
    from kvexp.cli.session import attach_terminal
    from kvexp.cli.sweep import compose_grid

    grid = compose_grid(["fit=quick", "dataset=practice", *rest], flags.config_dir, flags.multirun)
    if grid[0].fit is None or grid[0].fit.to is None:
        raise KvexpError("set fit.to=FOLDER, where the checkpoint is written")
    console = attach_terminal()
    from kvexp.fitting.run import run_fits

    fitted = run_fits(grid, console)
    for job, curves, _ in fitted:
        (_, first), (_, last) = curves.held_out[0], curves.held_out[-1]
        verdict = "fell" if last < first else "DID NOT FALL: it went"
        options = [f"press={job.settings.press_name}", f"press.checkpoint={job.folder}"]
        print(printable(f"The held-out loss {verdict} from {first:.4f} to {last:.4f}. Use: {shlex.join(options)}"))
    if problem := next((each.problem for each in fitted if each.problem), None):
        raise KvexpError(problem)
