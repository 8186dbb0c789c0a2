"""The one path that every call takes, and what owners and people may do."""
