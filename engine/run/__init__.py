"""One run from its start to its end: set-up, validation, health and callbacks."""
