-- An erased receipt has a remnant in place of its body.

ALTER TABLE receipts ADD COLUMN remnant VARCHAR;
COMMENT ON COLUMN receipts.remnant IS 'What stays of an erased receipt, as one line of JSON; else null. Its body is then null, and its columns are derived from this.';

ALTER TABLE archive_info ADD COLUMN erasures_from BIGINT;
COMMENT ON COLUMN archive_info.erasures_from IS 'The erased receipts below this seq have been carried out in this file. Null is 0.';
