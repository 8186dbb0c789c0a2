-- Rows that are read in the order of their making get a `position`, which the database assigns.
-- SQLite cannot add a primary key to a table, so each is rebuilt.

ALTER TABLE clients RENAME TO former;
CREATE TABLE clients (position INTEGER PRIMARY KEY, client_id TEXT NOT NULL UNIQUE, data BLOB NOT NULL);
INSERT INTO clients (position, client_id, data) SELECT rowid, client_id, data FROM former;
DROP TABLE former;

ALTER TABLE grants RENAME TO former;
CREATE TABLE grants (
    position INTEGER PRIMARY KEY, grant_id TEXT NOT NULL UNIQUE, client_id TEXT NOT NULL, parent_id TEXT,
    on_behalf_of TEXT, expires_at TEXT NOT NULL, revoked BOOLEAN NOT NULL, data BLOB NOT NULL
);
INSERT INTO grants (position, grant_id, client_id, parent_id, on_behalf_of, expires_at, revoked, data)
SELECT rowid, grant_id, client_id, parent_id, on_behalf_of, expires_at, revoked, data FROM former;
DROP TABLE former;
CREATE INDEX grants_by_client ON grants (client_id, expires_at);
CREATE INDEX grants_by_parent ON grants (parent_id) WHERE parent_id IS NOT NULL;
CREATE INDEX grants_by_expiry ON grants (expires_at) WHERE NOT revoked;

ALTER TABLE operations RENAME TO former;
CREATE TABLE operations (
    position INTEGER PRIMARY KEY, client_id TEXT NOT NULL, operation_id TEXT NOT NULL, grant_id TEXT,
    finished_at TEXT, data BLOB NOT NULL, result BLOB, UNIQUE (client_id, operation_id)
);
INSERT INTO operations (position, client_id, operation_id, grant_id, finished_at, data, result)
SELECT rowid, client_id, operation_id, grant_id, finished_at, data, result FROM former;
DROP TABLE former;
CREATE INDEX operations_by_client ON operations (client_id, position);
CREATE INDEX operations_unfinished ON operations (grant_id) WHERE finished_at IS NULL;
CREATE INDEX operations_with_results ON operations (finished_at) WHERE result IS NOT NULL;

ALTER TABLE inbox RENAME TO former;
CREATE TABLE inbox (
    position INTEGER PRIMARY KEY, client_id TEXT NOT NULL, operation_id TEXT NOT NULL, expires_at TEXT NOT NULL,
    data BLOB NOT NULL, UNIQUE (client_id, operation_id)
);
INSERT INTO inbox (position, client_id, operation_id, expires_at, data)
SELECT rowid, client_id, operation_id, expires_at, data FROM former;
DROP TABLE former;
CREATE INDEX inbox_by_expiry ON inbox (expires_at);

ALTER TABLE webhook_queue RENAME TO former;
CREATE TABLE webhook_queue (
    position INTEGER PRIMARY KEY, message_id TEXT NOT NULL UNIQUE, endpoint TEXT NOT NULL, body BLOB NOT NULL,
    attempts INTEGER NOT NULL, due_at TEXT
);
INSERT INTO webhook_queue (position, message_id, endpoint, body, attempts, due_at)
SELECT rowid, message_id, endpoint, body, attempts, due_at FROM former;
DROP TABLE former;
CREATE INDEX webhook_queue_by_time ON webhook_queue (endpoint, due_at, position);
CREATE INDEX webhook_queue_by_age ON webhook_queue (endpoint, position);

-- `user` is a reserved word in standard SQL.
ALTER TABLE standing_approvals RENAME COLUMN user TO user_key;
ALTER TABLE sessions RENAME COLUMN user TO user_key;

-- A `presence_id` names one unbroken stretch of a client's presence, over any number of connections.
ALTER TABLE presence RENAME COLUMN spell TO presence_id;
ALTER TABLE sessions RENAME COLUMN spell TO presence_id;
UPDATE sessions
SET data = CAST(json_set(json_remove(CAST(data AS TEXT), '$.spell'), '$.presence_id', presence_id) AS BLOB);

-- These find the few held sessions and standing claims without a hint to the planner.
CREATE INDEX sessions_held_by_time ON sessions (updated_at) WHERE holder IS NOT NULL;
CREATE INDEX session_claims ON session_events (session_id, kept_from) WHERE kept_from IS NULL;
DROP INDEX session_reports;
CREATE INDEX session_reports ON session_events (session_id, message_seq, seq) WHERE message_seq IS NOT NULL;
