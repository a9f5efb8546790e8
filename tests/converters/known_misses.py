"""The node tests that mil-lower refuses, each with a pattern for the reason that it gives."""

KNOWN_MISSES = {}
