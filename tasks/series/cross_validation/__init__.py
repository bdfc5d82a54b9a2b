"""--folds, and whether a starting model has seen the held-out data."""
