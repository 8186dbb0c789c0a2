"""MCP for agents: the stdio proxy and the HTTP endpoint."""
