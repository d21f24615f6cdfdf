"""Where presets live: kvexp's own `conf` folder, and the user's."""

import sys
from collections.abc import Sequence
from pathlib import Path

from kvexp.config import CONF
from kvexp.errors import KvexpError

GROUPS = ("press", "model", "dataset", "demotion", "sampling", "experiment", "executor")


def choices(group: str, folders: Sequence[Path]) -> list[str]:
    return sorted(path.stem for folder in (CONF, *folders) for path in (folder / group).glob("*.yaml"))


def adopt(folders: Sequence[Path]) -> None:
    """Check the user's folders, and make the Python files in them importable."""
    for folder in folders:
        if not folder.is_dir():
            raise KvexpError(f"--config-dir {folder}: no such folder")
        for group in GROUPS if folder.resolve() != CONF else ():
            for path in (folder / group).glob("*.yaml"):
                if (CONF / group / path.name).exists():  # Hydra would take ours, and say nothing
                    raise KvexpError(f"{path} has the name of a built-in preset, which would hide it; rename it")
        if str(folder.resolve()) not in sys.path:
            sys.path.append(str(folder.resolve()))
