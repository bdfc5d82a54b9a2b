"""One file for each family of models, and what they share. `table.py` says which opens which."""
