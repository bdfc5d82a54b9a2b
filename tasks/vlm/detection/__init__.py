"""Boxes as a model writes them, as training moves them, and as people see them."""
