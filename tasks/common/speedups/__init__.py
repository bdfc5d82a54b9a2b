"""What changes the speed and, to rounding, never the result."""
