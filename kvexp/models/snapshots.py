"""Files from a folder or the Hub, with an identity that changes whenever they do."""

import hashlib
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from kvexp.errors import KvexpError

# Reading every weight would take longer than resuming a grid, so larger files are known by size and time.
HASHED_BYTES = 256 * 2**20
HUB_SECONDS = 10  # a firewall may drop a request rather than refuse it


class NotPublished(KvexpError):
    """The Hub answered, and has no such repository."""


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    digest: str  # the Hub commit, or a hash of the folder's files
    request: tuple[str, tuple[str, ...], str] | None = field(default=None, compare=False, repr=False)

    def __reduce__(self) -> tuple:
        """A worker on another machine fetches the same commit for itself."""
        return _arrive, (self.folder, self.digest, self.request)


def _arrive(folder: Path, digest: str, request: tuple[str, tuple[str, ...], str] | None) -> Snapshot:
    if request is None or any(folder.glob("*")):
        return Snapshot(folder, digest, request)
    name, patterns, what = request
    return fetch(name, patterns, what=what, revision=digest)


def fetch(name: str, patterns: Sequence[str], *, what: str, revision: str | None = None) -> Snapshot:
    """The files matching `patterns` in the folder or Hub repository `name`. `what` names them in errors."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return Snapshot(folder.resolve(), _digest(folder, patterns), (str(folder.resolve()), tuple(patterns), what))
    if name.startswith((".", "/", "~")) or folder.exists():
        raise KvexpError(f"{what}: {name} is not a folder")
    try:
        folder = _download(name, patterns, revision)
    except Exception as error:  # the client lets its HTTP library's errors through, besides its own
        reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise KvexpError(f"{what}: {name} is neither a folder nor a reachable Hub repository ({reason})") from error
    return Snapshot(folder, folder.name, (name, tuple(patterns), what))


def _download(name: str, patterns: Sequence[str], revision: str | None) -> Path:
    """Falls back on the cached copy, whatever keeps the Hub from answering."""
    from huggingface_hub import model_info, snapshot_download
    from huggingface_hub.errors import RevisionNotFoundError
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        """The client draws its bars even when every file is cached, which takes less time than this."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 2, "leave": False})

        def display(self, *args: Any, **kwargs: Any) -> bool:
            return time.time() >= self.start_t + self.delay and super().display(*args, **kwargs)

    wanted: dict[str, Any] = {"revision": revision, "allow_patterns": list(patterns)}
    try:
        if not re.fullmatch("[0-9a-f]{40}", revision or ""):
            model_info(name, revision=revision, timeout=HUB_SECONDS)  # the download's own request has no time limit
        return Path(snapshot_download(name, **wanted, tqdm_class=LateBar))
    except RevisionNotFoundError:
        raise
    except Exception:
        with suppress(OSError):
            return Path(snapshot_download(name, **wanted, local_files_only=True))
        raise


def _digest(folder: Path, patterns: Sequence[str]) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and not name.startswith(".") and any(fnmatch(name, pattern) for pattern in patterns):
            status = path.stat()
            digest.update(f"{name} {status.st_size}".encode())
            digest.update(path.read_bytes() if status.st_size <= HASHED_BYTES else str(status.st_mtime_ns).encode())
    return digest.hexdigest()
