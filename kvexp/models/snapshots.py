"""Files from a folder or the Hub, with an identity that changes whenever they do."""

import hashlib
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvexp.errors import KvexpError

HASHED_BYTES = 256 * 2**20  # the hash of a larger folder is remembered, since reading it takes longer than a resume
SETTLED_SECONDS = 2  # a file system's clock may be this coarse, and show a later write under the same time
HUB_SECONDS = 10  # a firewall may drop a request rather than refuse it
LONGEST_WAIT = 2**31 // 1000  # seconds. Sites set more to mean "never give up", and httpcore2 overflows on it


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
        folder = folder.resolve()
        try:
            return Snapshot(folder, _digest(folder, patterns), (str(folder), tuple(patterns), what))
        except OSError as error:
            raise KvexpError(f"{what}: cannot read {error.filename} ({error.strerror})") from error
    if name.startswith((".", "/", "~")) or folder.exists():
        raise KvexpError(f"{what}: {name} is not a folder")
    try:
        folder = _download(name, patterns, revision)
    except Exception as error:  # the client lets its HTTP library's errors through, besides its own
        raise _explained(error, f"{what}: {name}", name, revision) from error
    return Snapshot(folder, folder.name, (name, tuple(patterns), what))


def _explained(error: Exception, subject: str, name: str, revision: str | None) -> KvexpError:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    for cause in (error, error.__cause__):
        if isinstance(cause, errors.GatedRepoError):
            return KvexpError(f"{subject} is gated. Accept its terms at https://huggingface.co/{name}, then {log_in}")
        if isinstance(cause, errors.RepositoryNotFoundError):
            return NotPublished(f"{subject} is neither a folder nor on the Hub. If it is private, {log_in}")
        if isinstance(cause, errors.RevisionNotFoundError):
            return KvexpError(f"{subject} has no revision {revision}")
    reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
    return KvexpError(f"{subject} is neither a folder nor a reachable Hub repository ({reason})")


def _download(name: str, patterns: Sequence[str], revision: str | None) -> Path:
    """Falls back on the cached copy, whatever keeps the Hub from answering."""
    from huggingface_hub import constants, model_info, snapshot_download
    from huggingface_hub.errors import RevisionNotFoundError
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        """The client draws its bars even when every file is cached, which takes less time than this."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 2, "leave": False})

        def display(self, *args: Any, **kwargs: Any) -> bool:
            return time.time() >= self.start_t + self.delay and super().display(*args, **kwargs)

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT)
    wanted: dict[str, Any] = {"revision": revision, "allow_patterns": list(patterns)}
    try:
        if not re.fullmatch("[0-9a-f]{40}", revision or ""):
            model_info(name, revision=revision, timeout=HUB_SECONDS)  # the download's own request has no time limit
        return Path(snapshot_download(name, **wanted, tqdm_class=LateBar))
    except RevisionNotFoundError:
        raise
    except Exception:
        with suppress(OSError):
            cached = Path(snapshot_download(name, **wanted, local_files_only=True))
            if _matching(cached, patterns):  # a refused download leaves an empty folder
                return cached
        raise


def _matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    found = {path for pattern in patterns for path in folder.glob(pattern)}
    return sorted(path for path in found if path.is_file() and not path.name.startswith("."))


def _digest(folder: Path, patterns: Sequence[str]) -> str:
    """Of the files' names and every byte."""
    from huggingface_hub import cached_assets_path

    paths = _matching(folder, patterns)
    statuses = [path.stat() for path in paths]
    memo = None
    is_large = sum(status.st_size for status in statuses) > HASHED_BYTES
    if is_large and all(abs(time.time() - status.st_ctime) >= SETTLED_SECONDS for status in statuses):
        # Copies and archives preserve the time of modification. Nothing preserves the time of the last change.
        marks = [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
        with suppress(OSError):
            memo = cached_assets_path("kvexp", subfolder="hashes") / _hash(repr((paths, marks)))
            if len(known := memo.read_text()) == 64:
                return known
    with ThreadPoolExecutor(8) as pool:
        digest = _hash(
            repr([*zip((p.relative_to(folder).as_posix() for p in paths), pool.map(_read, paths), strict=True)])
        )
    if memo is not None:
        with suppress(OSError):
            memo.write_text(digest)
    return digest


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _read(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
