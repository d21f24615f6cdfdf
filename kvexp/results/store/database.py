"""The SQLite file under the store: its format version, its transactions and its faults."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kvexp.errors import KvexpError
from kvexp.results.store import formats
from kvexp.results.store.formats import APPLICATION_ID, FORMAT_VERSION

BUSY_SECONDS = 120

_ADVICE = {
    sqlite3.SQLITE_FULL: "the disk is full. Free some space and repeat the command; finished rows are kept",
    sqlite3.SQLITE_IOERR: "the disk refused a read or a write. Check its space and quota, then repeat the command",
    sqlite3.SQLITE_READONLY: "it cannot be written. Check its permissions, or choose another output_dir",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened. Check the folder's permissions, or choose another output_dir",
    sqlite3.SQLITE_BUSY: f"another process has kept it locked for {BUSY_SECONDS} s",
    sqlite3.SQLITE_CORRUPT: "it is damaged. Restore a copy, or move it aside to start afresh",
    sqlite3.SQLITE_NOTADB: "it is damaged, or not a kvexp store. Restore a copy, or move it aside to start afresh",
}


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Word a full disk or a refused write as one message."""
    try:
        yield
    except OSError as error:
        raise KvexpError(f"Cannot write to {folder}: {error.strerror or error}.") from error


class Database:
    """Keeps SQLite's rollback journal: unlike WAL it works on network disks, and the store stays one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_format_1 = False  # it is read through views, until the first write upgrades it
        with self._faults():
            self.connection = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None)
        try:
            self._prepare()
        except BaseException:
            self.connection.close()
            raise

    def query(self, sql: str, *parameters: Any) -> list[Any]:
        with self._faults():
            try:
                return self.connection.execute(sql, parameters).fetchall()
            except sqlite3.OperationalError:
                if not self._was_upgraded():
                    raise
        return self.query(sql, *parameters)

    @contextmanager
    def transaction(self, *, upgrade: bool = True) -> Iterator[sqlite3.Connection]:
        """One inside another is part of it. Without `upgrade`, write only to a table that format 1 has too."""
        if self.connection.in_transaction:
            yield self.connection
            return
        if upgrade and self._is_format_1:
            self._upgrade()
        with self._faults(), self.connection:
            self.connection.execute("BEGIN IMMEDIATE")
            yield self.connection

    def shrink(self) -> None:
        """Give free pages back to the disk, if it has room for the copy that this takes."""
        with suppress(KvexpError):
            self.query("VACUUM")

    def _upgrade(self) -> None:
        with self.transaction(upgrade=False) as connection:
            if self._was_upgraded():
                return
            formats.upgrade(connection)
        self._is_format_1 = False
        self.shrink()

    def _was_upgraded(self) -> bool:
        """By another process, since this one last looked."""
        if not self._is_format_1 or self.connection.execute("PRAGMA user_version").fetchall() == [(1,)]:
            return False
        formats.drop_views(self.connection)
        self._is_format_1 = False
        return True

    def _prepare(self) -> None:
        self.query("PRAGMA page_size = 8192")
        self.query("PRAGMA synchronous = FULL")
        self.query("PRAGMA secure_delete = FAST")  # some builds would write every freed page twice
        if self._is_empty():
            with self.transaction() as connection:
                if self._is_empty():  # another process may have been quicker
                    formats.create(connection)
        if self.query("PRAGMA application_id") != [(APPLICATION_ID,)]:
            raise KvexpError(f"{self.path} is not a kvexp store. Move it aside, or choose another output_dir.")
        [(version,)] = self.query("PRAGMA user_version")
        if version > FORMAT_VERSION:
            raise KvexpError(
                f"{self.path} has format {version}, and this kvexp reads formats up to {FORMAT_VERSION}. "
                "Upgrade kvexp, or choose another output_dir."
            )
        if version == 1:
            self._is_format_1 = True
            with self._faults():
                formats.add_views(self.connection)

    def _is_empty(self) -> bool:
        return not self.query("SELECT 1 FROM sqlite_master LIMIT 1")

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            advice = _ADVICE.get(getattr(error, "sqlite_errorcode", 0) & 0xFF)  # the low byte is the primary code
            raise KvexpError(f"Cannot use the store {self.path}: {advice or error}.") from error
