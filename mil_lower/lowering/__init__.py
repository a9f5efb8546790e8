"""Lowering a legal graph to MIL, op by op."""
