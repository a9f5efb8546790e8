"""Comparing a saved package with an independent run of its source model."""
