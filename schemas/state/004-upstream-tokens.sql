-- OAuth tokens, registrations and logins under way. `person` is '' for a shared login.
-- `sealed` is AES-256-GCM under the workspace's tokens.key. `ends_s` is Unix time.
CREATE TABLE upstream_tokens (
    upstream TEXT NOT NULL, person TEXT NOT NULL, name TEXT NOT NULL, sealed BLOB NOT NULL, ends_s BIGINT,
    PRIMARY KEY (upstream, person, name)
) WITHOUT ROWID;
