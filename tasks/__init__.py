"""Models, losses, batches and metrics, one folder a task."""
