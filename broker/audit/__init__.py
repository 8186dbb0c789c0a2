"""Receipts, their Merkle tree, the DuckDB archive and its verification."""
