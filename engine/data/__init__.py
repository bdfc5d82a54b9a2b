"""Which examples make up a step, and how they are loaded."""
