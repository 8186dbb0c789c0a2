"""The database: what the host needs to decide the next call."""
