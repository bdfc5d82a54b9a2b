"""Measurements of speed, memory and robustness. Run each as `python -m benchmarks.NAME`."""

from pathlib import Path

RECIPES = Path(__file__).parents[1] / "recipes"
