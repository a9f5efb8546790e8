"""Tracing transformers' models with our memories in place of their cache."""
