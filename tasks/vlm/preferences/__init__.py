"""Preference tuning: its data, the starting model's stored scores, and its evaluation. `objectives/` has the losses."""
