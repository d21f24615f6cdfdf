"""Copy one store into another. Only what the target lacks is added, so a merge can be repeated or resumed."""

from dataclasses import dataclass, field

from kvexp.results.store.answers import ANSWERS, EVERY_ANSWER, KEY, KEYS_PER_READ, PARTIALS, SCORES
from kvexp.results.store.store import Store


@dataclass
class Merged:
    grids: list[str] = field(default_factory=list)  # of the source, oldest first
    new_runs: int = 0
    new_answers: int = 0
    conflicts: int = 0  # answers that both have, with different predictions; the target's stay


def merge(source: Store, target: Store) -> Merged:
    merged, known = Merged(), target.latest_grids()
    grids = source.database.query("SELECT * FROM grids ORDER BY stamp")
    runs = source.database.query("SELECT grid, id, cell, row_set FROM runs ORDER BY grid, position")
    _copy(source, target, "origins")
    for cell in dict.fromkeys(run.cell.key for run in source.runs()):
        _copy_answers(source, target, cell, merged)
        _copy_the_rest(source, target, cell)
    with target.database.transaction() as connection:  # last, so that no run is seen before its answers
        _copy(source, target, "row_sets")
        _copy(source, target, "sources")
        connection.executemany("INSERT OR IGNORE INTO grids VALUES (?, ?, ?, ?)", grids)
        connection.executemany(
            "INSERT INTO runs SELECT :grid, (SELECT coalesce(max(position) + 1, 0) FROM runs WHERE grid = :grid), "
            ":id, :cell, :rows WHERE NOT EXISTS (SELECT 1 FROM runs WHERE grid = :grid AND id = :id)",
            [dict(zip(("grid", "id", "cell", "rows"), run, strict=True)) for run in runs],
        )
    merged.grids, merged.new_runs = [grid for grid, *_ in grids], len({run for _, run, *_ in runs} - set(known))
    return merged


def _copy(source: Store, target: Store, table: str) -> None:
    if lines := source.database.query(f"SELECT * FROM {table}"):
        with target.database.transaction() as connection:
            connection.executemany(f"INSERT OR IGNORE INTO {table} VALUES ({','.join('?' * len(lines[0]))})", lines)


def _copy_answers(source: Store, target: Store, cell: str, merged: Merged) -> None:
    keys = [key for (key,) in source.database.query(f"SELECT key {ANSWERS}", cell)]
    columns = "key, stamp, origin, checksum, prediction, details, arrays, view, keep"
    for start in range(0, len(keys), KEYS_PER_READ):
        chunk = keys[start : start + KEYS_PER_READ]
        theirs = list(source.some(f"SELECT {columns} {ANSWERS}", cell, chunk))
        with target.database.transaction() as connection:
            ours = dict(target.some(f"SELECT key, prediction {EVERY_ANSWER}", cell, chunk))
            new = [(cell, *line) for line in theirs if line[0] not in ours]
            target.add_keys(line[:2] for line in new)
            connection.executemany(f"INSERT INTO answers VALUES ({KEY}, {KEY}, ?, ?, ?, ?, ?, ?, ?, ?)", new)
        merged.new_answers += len(new)
        merged.conflicts += sum(ours.get(line[0], line[4]) != line[4] for line in theirs)


def _copy_the_rest(source: Store, target: Store, cell: str) -> None:
    """A score of a prediction that was not copied does no harm: its checksum fits no answer."""
    scores = [(cell, *line) for line in source.database.query(f"SELECT key, checksum, score, vote {SCORES}", cell)]
    partials = source.database.query(f"SELECT key, tokens {PARTIALS}", cell)
    failures = source.database.query("SELECT * FROM failures WHERE cell = ?", cell)
    with target.database.transaction() as connection:
        answered = {key for (key,) in target.database.query(f"SELECT key {EVERY_ANSWER}", cell)}
        partials = [(cell, *line) for line in partials if line[0] not in answered]
        target.add_keys(line[:2] for line in scores + partials)
        connection.executemany(f"INSERT OR IGNORE INTO scores VALUES ({KEY}, {KEY}, ?, ?, ?)", scores)
        connection.executemany(f"INSERT OR IGNORE INTO partials VALUES ({KEY}, {KEY}, ?)", partials)
        connection.executemany("INSERT OR IGNORE INTO failures VALUES (?, ?, ?)", failures)
