"""From examples to token sequences and batches."""
