"""Storing a model's weights in fewer bits. docs/shrink.md describes the method."""
