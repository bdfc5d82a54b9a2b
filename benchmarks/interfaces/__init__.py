"""Every command and Python entry point, timed as a user runs it, on a small input and on a large one."""
