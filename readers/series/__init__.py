"""Multichannel recordings, from the files that users have."""
