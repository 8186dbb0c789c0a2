"""Serves a host over the network."""
