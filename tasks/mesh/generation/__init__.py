"""Sampling meshes from a trained decoder, and scoring the samples."""
