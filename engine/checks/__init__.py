"""The engine checks its promise on a user's model: a few examples give the same whole and in pieces."""
