"""Progress, trackers, the profiler and results."""
