"""MCP servers behind the gate. Only stdio.py, http.py and channel.py import the SDK."""
