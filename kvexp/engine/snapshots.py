"""Files from a folder or the Hub, with an identity that changes whenever they do."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from kvexp.errors import KvexpError

# Reading every weight would take longer than resuming a grid, so larger files are known by size and time.
HASHED_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    digest: str  # the Hub commit, or a hash of the folder's files


def fetch(name: str, patterns: Sequence[str], *, what: str, revision: str | None = None) -> Snapshot:
    """The files matching `patterns` in the folder or Hub repository `name`. `what` names them in errors."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return Snapshot(folder.resolve(), _digest(folder, patterns))
    if name.startswith((".", "/", "~")) or folder.exists():
        raise KvexpError(f"{what}: {name} is not a folder")

    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # the client lets its HTTP library's errors through, besides its own
        reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise KvexpError(f"{what}: {name} is neither a folder nor a reachable Hub repository ({reason})") from error
    return Snapshot(folder, folder.name)


def _digest(folder: Path, patterns: Sequence[str]) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and not name.startswith(".") and any(fnmatch(name, pattern) for pattern in patterns):
            status = path.stat()
            digest.update(f"{name} {status.st_size}".encode())
            digest.update(path.read_bytes() if status.st_size <= HASHED_BYTES else str(status.st_mtime_ns).encode())
    return digest.hexdigest()
