"""Applying a saved model to new recordings."""
