"""The presets, kvexp's own and the user's, read without Hydra. They are the files that the command composes."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from kvexp.config import CONF
from kvexp.errors import KvexpError, did_you_mean


def choices(group: str, folders: Sequence[Path]) -> list[str]:
    return sorted(path.stem for folder in (CONF, *folders) for path in (folder / group).glob("*.yaml"))


def check_known(key: str, name: str, known: Sequence[str], advice: str = "") -> None:
    if name not in known:
        raise KvexpError(f"{key}={name} is unknown.{did_you_mean(name, known)}{advice} Choose from {', '.join(known)}.")


def adopt(folders: Sequence[Path]) -> None:
    """Check the user's folders, and make the Python files in them importable."""
    for folder in folders:
        if not folder.is_dir():
            raise KvexpError(f"--config-dir {folder}: no such folder")
        for ours in CONF.glob("*/*.yaml") if folder.resolve() != CONF else ():
            if (path := folder / ours.relative_to(CONF)).exists():  # Hydra would take ours, and say nothing
                raise KvexpError(f"{path} has the name of a built-in preset, which would hide it; rename it")
        if str(folder.resolve()) not in sys.path:
            sys.path.append(str(folder.resolve()))


def load_preset(group: str, name: str, folders: Sequence[Path] = ()) -> dict[str, Any]:
    """With the presets of its own group that its `defaults` list names."""
    try:
        tree: Any = OmegaConf.create({group: _merged(group, name, folders, ())})
        return OmegaConf.to_container(tree[group], resolve=True, throw_on_missing=True)  # type: ignore[return-value]
    except (OmegaConfBaseException, YAMLError, OSError, UnicodeError) as error:
        raise KvexpError(f"cannot read {group}={name}: {str(error).splitlines()[0]}") from None


def overlaid(preset: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Mappings merge at any depth, as overrides do."""
    merged = dict(preset)
    for key, value in options.items():
        both = isinstance(value, dict) and isinstance(preset.get(key), dict)
        merged[key] = overlaid(preset[key], value) if both else value
    return merged


def _merged(group: str, name: str, folders: Sequence[Path], heirs: tuple[str, ...]) -> dict[str, Any]:
    check_known(group, name, choices(group, folders))
    path = next(path for folder in (CONF, *folders) if (path := folder / group / f"{name}.yaml").exists())
    loaded = OmegaConf.load(path)
    if not isinstance(loaded, DictConfig):
        raise KvexpError(f"{path} must hold keys and values")
    own: Any = OmegaConf.to_container(loaded)
    defaults = own.pop("defaults", [])
    if name in heirs or not (isinstance(defaults, list) and all(isinstance(parent, str) for parent in defaults)):
        raise KvexpError(f"{path}: `defaults` must list other presets of {group}")
    merged: dict[str, Any] = {}
    for parent in defaults if "_self_" in defaults else [*defaults, "_self_"]:
        merged = overlaid(merged, own if parent == "_self_" else _merged(group, parent, folders, (*heirs, name)))
    return merged
