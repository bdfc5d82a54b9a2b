"""Entry scripts, one a task."""
