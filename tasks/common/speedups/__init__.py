"""What changes the speed and, beyond rounding, never the result. `--no_speedups` turns all of it off."""
