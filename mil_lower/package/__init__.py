"""Writing, checking and reading .mlpackage folders."""
