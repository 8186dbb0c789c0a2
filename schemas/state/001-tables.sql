-- state.sqlite. Instants are RFC 3339 text in UTC, which sorts by time. `data` columns are JSON.

CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

-- One row: the Merkle frontier of all receipts, and the latest time that the host has seen.
CREATE TABLE tree (size INTEGER NOT NULL, frontier BLOB NOT NULL, clock_ms INTEGER NOT NULL);
INSERT INTO tree (size, frontier, clock_ms) VALUES (0, x'', 0);

-- What the archive does not hold yet.
CREATE TABLE outbox (seq INTEGER PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE attachments (seq INTEGER NOT NULL, kind TEXT NOT NULL, content TEXT NOT NULL);

CREATE TABLE credentials (
    token_sha256 BLOB PRIMARY KEY, role TEXT NOT NULL, subject TEXT NOT NULL
) WITHOUT ROWID;
CREATE TABLE clients (client_id TEXT NOT NULL UNIQUE, data BLOB NOT NULL);
CREATE TABLE people (name TEXT PRIMARY KEY, data BLOB NOT NULL) WITHOUT ROWID;

-- A spell is one unbroken stretch of a client's presence, over any number of connections.
CREATE TABLE presence (
    client_id TEXT NOT NULL, connection TEXT NOT NULL, spell TEXT NOT NULL, lapses_at TEXT NOT NULL,
    PRIMARY KEY (client_id, connection)
) WITHOUT ROWID;

CREATE TABLE grants (
    grant_id TEXT NOT NULL UNIQUE, client_id TEXT NOT NULL, parent_id TEXT, on_behalf_of TEXT,
    expires_at TEXT NOT NULL, revoked INTEGER NOT NULL, data BLOB NOT NULL
);
CREATE INDEX grants_by_client ON grants (client_id, expires_at);
CREATE INDEX grants_by_parent ON grants (parent_id) WHERE parent_id IS NOT NULL;
CREATE INDEX grants_by_expiry ON grants (expires_at) WHERE NOT revoked;
CREATE TABLE usage (grant_id TEXT PRIMARY KEY, data BLOB NOT NULL) WITHOUT ROWID;

-- The subject is a client, or the root of a tree of grants.
CREATE TABLE seen (subject TEXT NOT NULL, label TEXT NOT NULL, PRIMARY KEY (subject, label)) WITHOUT ROWID;

-- A row outlives its result, so that its UUID is never run again.
CREATE TABLE operations (
    client_id TEXT NOT NULL, operation_id TEXT NOT NULL, grant_id TEXT, finished_at TEXT,
    data BLOB NOT NULL, result BLOB, UNIQUE (client_id, operation_id)
);
CREATE INDEX operations_by_client ON operations (client_id);
CREATE INDEX operations_unfinished ON operations (grant_id) WHERE finished_at IS NULL;
CREATE INDEX operations_with_results ON operations (finished_at) WHERE result IS NOT NULL;

-- A request that repeated a waiting or refused call, and is answered with that call's operation.
CREATE TABLE aliases (
    client_id TEXT NOT NULL, request_id TEXT NOT NULL, fingerprint TEXT NOT NULL, operation_id TEXT NOT NULL,
    PRIMARY KEY (client_id, request_id)
) WITHOUT ROWID;
-- The calls that are answered so: while they wait (no `ends_at`), and for a time after a person's denial.
CREATE TABLE holds (
    grant_id TEXT NOT NULL, call_digest TEXT NOT NULL, operation_id TEXT NOT NULL, ends_at TEXT,
    PRIMARY KEY (grant_id, call_digest)
) WITHOUT ROWID;

CREATE TABLE inbox (
    client_id TEXT NOT NULL, operation_id TEXT NOT NULL, expires_at TEXT NOT NULL, data BLOB NOT NULL,
    UNIQUE (client_id, operation_id)
);
CREATE INDEX inbox_by_expiry ON inbox (expires_at);

-- Approvals that a person extended to a tool for the rest of a grant.
CREATE TABLE standing_approvals (
    grant_id TEXT NOT NULL, tool TEXT NOT NULL, definition TEXT NOT NULL, user TEXT NOT NULL,
    PRIMARY KEY (grant_id, tool, definition, user)
) WITHOUT ROWID;

CREATE TABLE records (
    position INTEGER PRIMARY KEY, record_id TEXT NOT NULL UNIQUE, kind TEXT NOT NULL,
    experiment_id TEXT NOT NULL, data BLOB NOT NULL
);
CREATE INDEX records_by_experiment ON records (experiment_id, kind);
CREATE INDEX records_by_kind ON records (kind);
CREATE TABLE record_scopes (
    scope TEXT NOT NULL, kind TEXT NOT NULL, position INTEGER NOT NULL, PRIMARY KEY (scope, kind, position)
) WITHOUT ROWID;
CREATE TABLE handles (
    client_id TEXT NOT NULL, handle TEXT NOT NULL, record_id TEXT NOT NULL,
    PRIMARY KEY (client_id, handle), UNIQUE (client_id, record_id)
) WITHOUT ROWID;

-- `data` is what replaying the session's events gives. `holder` is the client that holds it now.
-- A row outlives its events, so that a `seq` is never used twice and the session stays with its user.
CREATE TABLE sessions (
    session_id TEXT PRIMARY KEY, user TEXT NOT NULL, holder TEXT, spell TEXT, updated_at TEXT NOT NULL,
    data BLOB NOT NULL
) WITHOUT ROWID;
CREATE INDEX sessions_by_holder ON sessions (holder, spell, user) WHERE holder IS NOT NULL;
CREATE INDEX sessions_by_time ON sessions (updated_at);

-- `message_seq` is the message that a delivery report is about. Retention counts from `kept_from`: the event's
-- time, or for a claim the time at which it ended. While a claim stands it is null, since a replay needs it.
CREATE TABLE session_events (
    session_id TEXT NOT NULL, seq INTEGER NOT NULL, message_seq INTEGER, kept_from TEXT, data BLOB NOT NULL,
    UNIQUE (session_id, seq)
);
CREATE INDEX session_events_by_age ON session_events (kept_from, session_id, seq);
CREATE INDEX session_reports ON session_events (session_id, message_seq) WHERE message_seq IS NOT NULL;

-- What each webhook has not taken yet. `endpoint` is a digest of its URL, which may hold a secret.
-- A message with no `due_at` was given up on, and stays until the owner retries or discards it.
CREATE TABLE webhook_queue (
    message_id TEXT NOT NULL UNIQUE, endpoint TEXT NOT NULL, body BLOB NOT NULL,
    attempts INTEGER NOT NULL, due_at TEXT
);
CREATE INDEX webhook_queue_by_time ON webhook_queue (endpoint, due_at);

-- `dropped` counts the messages that a full queue pushed out.
CREATE TABLE webhook_endpoints (
    endpoint TEXT PRIMARY KEY, queued INTEGER NOT NULL DEFAULT 0, dropped INTEGER NOT NULL DEFAULT 0,
    last_error TEXT
) WITHOUT ROWID;
