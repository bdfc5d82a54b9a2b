"""Scores, and the images and tables that go with them."""
