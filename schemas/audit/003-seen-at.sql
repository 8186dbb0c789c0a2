ALTER TABLE checkpoints ADD COLUMN seen_at TIMESTAMP;
COMMENT ON COLUMN checkpoints.seen_at IS 'In a mirror: when its keeper first saw this checkpoint, by their own clock, in UTC. Else null. It is not signed.';
