-- The roles that the owner gave by name. Those that come with a group are in broker.toml.
CREATE TABLE roles (person TEXT NOT NULL, role TEXT NOT NULL, PRIMARY KEY (person, role)) WITHOUT ROWID;

-- Proposed rules that wait for a decision: the proposal as it is shown, and its files by name.
CREATE TABLE proposals (proposal_id TEXT PRIMARY KEY, data BLOB NOT NULL, files BLOB NOT NULL);
