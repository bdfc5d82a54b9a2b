"""Mesh generation: a triangle mesh is written as tokens, and a causal language model learns to continue them."""
