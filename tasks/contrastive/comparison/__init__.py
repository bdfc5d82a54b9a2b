"""Models side by side: the data that they are scored on, the scorecard of each, and the table of them."""
