"""`samestep clean`: scores for the pairs, a threshold from the data, copies, and the tables that result."""
