"""The run folder: checkpoints, what identifies a run, and exported models."""
