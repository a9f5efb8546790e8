"""Choosing which nodes compute in fp16 and which in fp32. docs/check.md describes the steps."""
