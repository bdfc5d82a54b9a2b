"""Randomness as a function of the seed, the step and the example."""
