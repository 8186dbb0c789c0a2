-- A tally with no `definition` is being counted from the record, or is retired and its rows are being removed.
CREATE TABLE tallies (tally_id TEXT PRIMARY KEY, definition TEXT UNIQUE) WITHOUT ROWID;

-- A slot is a tally's id and the keyed digest of one key. Amounts are exact, as `7` or `15/2`.
-- `seq` is the receipt that last charged it. A key at zero has no row.
CREATE TABLE tally_totals (slot TEXT PRIMARY KEY, amount TEXT NOT NULL, seq INTEGER NOT NULL) WITHOUT ROWID;

-- The parts of those totals that will leave a window.
CREATE TABLE tally_charges (
    slot TEXT NOT NULL, ends_at TEXT NOT NULL, amount TEXT NOT NULL, PRIMARY KEY (slot, ends_at)
) WITHOUT ROWID;
CREATE INDEX tally_charges_by_end ON tally_charges (ends_at);

-- What unfinished operations will add or give back. `operation` also starts with the tally's id.
CREATE TABLE tally_claims (
    operation TEXT NOT NULL, slot TEXT NOT NULL, role TEXT NOT NULL, data BLOB NOT NULL,
    PRIMARY KEY (operation, slot, role)
) WITHOUT ROWID;
CREATE INDEX tally_claims_by_slot ON tally_claims (slot, role);
