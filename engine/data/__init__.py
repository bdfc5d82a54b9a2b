"""Which examples make up a step, how they are loaded, and how randomness is seeded."""
