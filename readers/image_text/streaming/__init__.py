"""Training data that is read as it is needed."""
