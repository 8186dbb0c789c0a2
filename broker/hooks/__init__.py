"""Governs a coding agent's built-in tools. It starts twice for each call, so it imports little."""
