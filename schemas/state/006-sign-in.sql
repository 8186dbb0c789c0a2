-- Secrets that stand in for a credential for a time: links, sessions, and OAuth's codes and tokens.
-- Only digests are stored. A pass ends with its `parent`, and with its holder's credential.
CREATE TABLE passes (
    digest BLOB PRIMARY KEY, kind TEXT NOT NULL, role TEXT NOT NULL, subject TEXT NOT NULL,
    parent BLOB NOT NULL, ends_at TEXT NOT NULL, data BLOB NOT NULL
) WITHOUT ROWID;
CREATE INDEX passes_by_holder ON passes (role, subject);
CREATE INDEX passes_by_parent ON passes (parent);
CREATE INDEX passes_by_end ON passes (ends_at);

-- Who signs in through the provider. `identity` is a keyed digest of the issuer and the subject.
-- `confirmed_at` is null once the provider has refused them. A row outlives its person, and so bars them.
CREATE TABLE identities (
    identity TEXT PRIMARY KEY, issuer TEXT NOT NULL, name TEXT NOT NULL UNIQUE, confirmed_at TEXT
) WITHOUT ROWID;

-- The grants that were taken from offers. `taker` is `owner` or `person:NAME`.
CREATE TABLE taken_grants (
    grant_id TEXT PRIMARY KEY, taker TEXT NOT NULL, offer TEXT NOT NULL, offered_to BLOB NOT NULL,
    taken_at TEXT NOT NULL
) WITHOUT ROWID;
CREATE INDEX taken_grants_by_taker ON taken_grants (taker, offer, taken_at);
