"""Scores of generated answers."""
