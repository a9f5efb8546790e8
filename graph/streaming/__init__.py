"""Turning a graph for whole clips into one that takes a chunk in each call. `driver.stream` is the pass."""
