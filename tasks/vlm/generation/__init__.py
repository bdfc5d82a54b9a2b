"""Writing answers with a model: search, sampling, the confidence of boxes, and whole tables."""
