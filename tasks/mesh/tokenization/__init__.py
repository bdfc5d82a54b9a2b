"""Meshes on a grid, and as the tokens that the decoder reads and writes."""
