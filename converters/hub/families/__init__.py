"""One file for each family of checkpoints. `table.py` lists them, and nothing else knows their names."""
