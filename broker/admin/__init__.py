"""What the owner does, and the frame of every person's action."""
