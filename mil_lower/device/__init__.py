"""Validation of a package on Apple hardware."""
