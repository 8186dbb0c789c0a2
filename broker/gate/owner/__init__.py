"""The actions of the owner and of people."""
