"""MCP servers behind the gate. Only stdio.py, http.py and session.py import the SDK."""
