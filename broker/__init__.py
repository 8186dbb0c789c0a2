"""A capability broker for AI agents."""
