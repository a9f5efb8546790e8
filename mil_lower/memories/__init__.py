"""Passes on what a model remembers. They see all its functions at once, since those must agree on it."""
