-- The hosts that share a state in PostgreSQL. In SQLite these tables are empty.
-- A host's archive holds the receipts below `archived`. `active` marks the last one that served.
CREATE TABLE hosts (
    name TEXT PRIMARY KEY, archived INTEGER NOT NULL, active BOOLEAN NOT NULL, seen_at TEXT, problem TEXT
) WITHOUT ROWID;

-- The evidence of receipt `seq`, in pieces, on its way from the host `origin` to the others.
CREATE TABLE host_files (
    seq INTEGER NOT NULL, path TEXT NOT NULL, piece INTEGER NOT NULL, origin TEXT NOT NULL, content BLOB NOT NULL,
    PRIMARY KEY (seq, path, piece)
);
