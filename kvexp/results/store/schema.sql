-- Format 1 of results.db; docs/store.md describes it.

-- Small numbers for cell keys and row keys, so that a batch of results lands on few pages of the index.
CREATE TABLE keys (id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE);

CREATE TABLE results (
    cell INTEGER NOT NULL REFERENCES keys,
    row INTEGER NOT NULL REFERENCES keys,
    stamp INTEGER NOT NULL,
    score REAL,
    prediction TEXT NOT NULL,
    details TEXT NOT NULL,
    arrays BLOB NOT NULL,
    -- Last, because SQLite reads a record only as far as the columns asked for.
    view TEXT,
    keep TEXT,
    UNIQUE (cell, row)
);
CREATE INDEX result_stamps ON results (cell, row, stamp);

CREATE TABLE failures (cell TEXT NOT NULL, row TEXT NOT NULL, message TEXT NOT NULL, PRIMARY KEY (cell, row));

CREATE TABLE row_sets (key TEXT PRIMARY KEY, rows TEXT NOT NULL);

CREATE TABLE grids (id TEXT PRIMARY KEY, command TEXT NOT NULL, versions TEXT NOT NULL, stamp INTEGER NOT NULL);

CREATE TABLE runs (
    grid TEXT NOT NULL REFERENCES grids,
    position INTEGER NOT NULL,
    id TEXT NOT NULL,
    cell TEXT NOT NULL,
    row_set TEXT NOT NULL REFERENCES row_sets,
    PRIMARY KEY (grid, position)
);
CREATE INDEX run_ids ON runs (id);

-- Summaries and intervals. Everything here can be made again from the tables above.
CREATE TABLE derived (name TEXT PRIMARY KEY, source TEXT NOT NULL, value TEXT NOT NULL);
