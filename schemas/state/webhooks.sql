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
