"""Core ML's choices of compute units, and what each means to the simulator."""

from __future__ import annotations

from mil_lower.graph.errors import InvalidError

COMPUTE_UNITS = ("CPU_ONLY", "CPU_AND_GPU", "CPU_AND_NE", "ALL")
FALLBACK = "CPU_AND_GPU"  # For a package that does not load with its default.


def check_compute_units(compute_units: object) -> None:
    if compute_units is not None and compute_units not in COMPUTE_UNITS:
        raise InvalidError(f"compute_units {compute_units!r} is not one of {', '.join(COMPUTE_UNITS)}")


def simulated_arithmetic(compute_units: str | None) -> str:
    """How the simulator sums fp16 products: "fixed-point" as in rule N5, "fp16" as in rule B39, or "fp32"."""
    return {"CPU_AND_NE": "fixed-point", "ALL": "fixed-point", "CPU_ONLY": "fp16"}.get(compute_units or "", "fp32")


def describe_run(runtime: str, compute_units: str | None) -> str:
    """Where and how a package ran, to follow the word "run"."""
    if runtime == "coreml":
        return f"on Core ML with {compute_units}" if compute_units else "on Core ML"
    return {
        "fixed-point": "in the simulator with the Neural Engine's reported fixed-point sums and activation tables",
        "fp16": "in the simulator with the CPU's reported fp16 sums",
        "fp32": "in the simulator with fp32 sums",
    }[simulated_arithmetic(compute_units)]
