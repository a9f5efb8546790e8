"""Running a saved package, in the simulator or on Core ML."""
