"""For each training script, the flags of a run that takes milliseconds a step, and the files that it needs."""
