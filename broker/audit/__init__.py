"""The record: the DuckDB archive, its checkpoints and its verification."""
