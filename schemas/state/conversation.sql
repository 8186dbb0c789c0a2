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
