"""Models that take pictures in their prompt: what the processor does, and how its results reach the text model."""
