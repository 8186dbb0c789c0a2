-- How the latest approvals, questions and tasks ended, for the people who could see them.
CREATE TABLE settled_items (
    position INTEGER PRIMARY KEY, client_id TEXT NOT NULL, operation_id TEXT NOT NULL, settled_at TEXT NOT NULL,
    data BLOB NOT NULL
);
CREATE INDEX settled_items_by_operation ON settled_items (client_id, operation_id);
CREATE INDEX settled_items_by_time ON settled_items (settled_at);
