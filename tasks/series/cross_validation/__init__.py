"""--folds: a run for each fold, and their scores together."""
