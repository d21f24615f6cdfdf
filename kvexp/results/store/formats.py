"""The store's tables, and the same tables made from a file of format 1."""

import json
import sqlite3
from pathlib import Path

from kvexp.results.store.codec import checksum

FORMAT_VERSION = 2
APPLICATION_ID = int.from_bytes(b"kvxp")

# Format 1 held an answer and its score in one line of `results`, under the row's key.
_FROM_FORMAT_1 = {
    "answers": "SELECT cell, row AS prompt, stamp, (SELECT id FROM old_origins WHERE cell = results.cell) AS origin, "
    "0 AS checksum, prediction, details, arrays, view, keep FROM results",
    "scores": "SELECT cell, row, 0 AS checksum, score, NULL AS vote FROM results",
    "origins": "SELECT DISTINCT id, made_with FROM old_origins",
    "partials": "SELECT 0 AS cell, 0 AS prompt, x'' AS tokens WHERE 0",
    "retired": "SELECT 0 AS cell, 0 AS prompt WHERE 0",
    "sources": "SELECT '' AS key, '' AS path, x'' AS text WHERE 0",
}


def create(connection: sqlite3.Connection) -> None:
    for statement in Path(__file__).with_name("schema.sql").read_text().split(";\n"):
        connection.execute(statement)
    connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def add_views(connection: sqlite3.Connection) -> None:
    """Make format 1 read as format 2, for this connection alone: the file stays as it is."""
    _find_origins(connection)
    for table, select in _FROM_FORMAT_1.items():
        connection.execute(f"CREATE TEMP VIEW {table} AS {select}")


def drop_views(connection: sqlite3.Connection) -> None:
    for table in _FROM_FORMAT_1:
        connection.execute(f"DROP VIEW IF EXISTS temp.{table}")


def upgrade(connection: sqlite3.Connection) -> None:
    """Call inside a transaction, so that a kill leaves format 1 whole."""
    drop_views(connection)
    _find_origins(connection)
    create(connection)
    for table, select in _FROM_FORMAT_1.items():
        connection.execute(f"INSERT INTO {table} {select}")
    connection.execute("DROP TABLE results")


def _find_origins(connection: sqlite3.Connection) -> None:
    """Format 1 knew versions only by grid, as of its last command, and a result's origin says so."""
    connection.execute("CREATE TEMP TABLE IF NOT EXISTS old_origins (cell INTEGER PRIMARY KEY, id, made_with)")
    runs = connection.execute("SELECT cell, versions FROM runs JOIN grids ON grids.id = grid ORDER BY stamp")
    for text, versions in runs.fetchall():
        cell = json.loads(text)
        known = {"device": cell["config"]["model"].get("device", "unknown"), "recorded": "when its grid last ran"}
        made_with = json.dumps(json.loads(versions) | known)
        connection.execute(
            "REPLACE INTO old_origins SELECT id, ?, ? FROM keys WHERE key = ?",
            (checksum(made_with), made_with, cell["key"]),
        )
