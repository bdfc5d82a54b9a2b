"""Tables in any of their formats, for every task."""
