-- Format 2 of results.db; docs/store.md describes it. An upgrade runs this too, and keeps the tables that it finds.

-- Small numbers for cell, answer and score keys, so that a batch of results lands on few pages of an index.
CREATE TABLE IF NOT EXISTS keys (id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE);

CREATE TABLE IF NOT EXISTS answers (
    cell INTEGER NOT NULL REFERENCES keys,
    prompt INTEGER NOT NULL REFERENCES keys,
    stamp INTEGER NOT NULL,
    origin INTEGER REFERENCES origins,
    checksum INTEGER NOT NULL,
    prediction TEXT NOT NULL,
    details TEXT NOT NULL,
    arrays BLOB NOT NULL,
    -- Last, because SQLite reads a record only as far as the columns asked for.
    view BLOB,
    keep TEXT,
    UNIQUE (cell, prompt)
);
CREATE INDEX IF NOT EXISTS answer_states ON answers (cell, prompt, stamp, origin, checksum);

-- A score counts only while `checksum` is its answer's, so it can never stand beside another prediction.
CREATE TABLE IF NOT EXISTS scores (
    cell INTEGER NOT NULL REFERENCES keys,
    row INTEGER NOT NULL REFERENCES keys,
    checksum INTEGER NOT NULL,
    score REAL,
    vote TEXT,
    PRIMARY KEY (cell, row)
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS partials (
    cell INTEGER NOT NULL REFERENCES keys,
    prompt INTEGER NOT NULL REFERENCES keys,
    tokens BLOB NOT NULL,
    UNIQUE (cell, prompt)
);

-- Answers that a recompute is about to replace. No run shows them.
CREATE TABLE IF NOT EXISTS retired (
    cell INTEGER NOT NULL REFERENCES keys,
    prompt INTEGER NOT NULL REFERENCES keys,
    PRIMARY KEY (cell, prompt)
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS failures (
    cell TEXT NOT NULL,
    row TEXT NOT NULL,
    message TEXT NOT NULL,
    PRIMARY KEY (cell, row)
);

-- `id` is a hash of `made_with`, and so the same in every store.
CREATE TABLE IF NOT EXISTS origins (id INTEGER PRIMARY KEY, made_with TEXT NOT NULL);

CREATE TABLE IF NOT EXISTS sources (key TEXT NOT NULL, path TEXT NOT NULL, text BLOB NOT NULL, UNIQUE (key, path));

CREATE TABLE IF NOT EXISTS row_sets (key TEXT PRIMARY KEY, rows TEXT NOT NULL);

CREATE TABLE IF NOT EXISTS grids (
    id TEXT PRIMARY KEY,
    command TEXT NOT NULL,
    versions TEXT NOT NULL,
    stamp INTEGER NOT NULL
);

CREATE TABLE IF NOT EXISTS runs (
    grid TEXT NOT NULL REFERENCES grids,
    position INTEGER NOT NULL,
    id TEXT NOT NULL,
    cell TEXT NOT NULL,
    row_set TEXT NOT NULL REFERENCES row_sets,
    PRIMARY KEY (grid, position)
);
CREATE INDEX IF NOT EXISTS run_ids ON runs (id);

-- Summaries and intervals. Everything here can be made again from the tables above.
CREATE TABLE IF NOT EXISTS derived (name TEXT PRIMARY KEY, source TEXT NOT NULL, value TEXT NOT NULL);
