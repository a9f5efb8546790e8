"""What a verification finds."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from mil_lower.comparison.arrays import Figures
from mil_lower.compute_units import describe_run
from mil_lower.graph.phrases import counted, first_few

_MOST_DIMS = 6  # How many flexible dims are printed.


@dataclass(frozen=True)
class Divergence:
    """The first source node on the way to a failed output at which the package leaves the reference."""

    node: str
    op_type: str
    cause: str  # overflow, underflow, cancellation, rounding, weights, compression or computation.
    detail: str
    snr_db: float  # Of its result.
    fused_with: list[str] = field(default_factory=list)  # Source nodes that the package computes together with it.

    def __str__(self) -> str:
        together = f" (computed together with {first_few(self.fused_with, 3)})" if self.fused_with else ""
        return f"{self.op_type} '{self.node}'{together}. Likely cause: {self.cause}. {self.detail}"


@dataclass(frozen=True)
class Coverage:
    """The inputs that were tried. Nothing is known of others."""

    inputs: str  # "yours" if the user's samples are among them, or else "generated".
    kinds: list[str]  # Of the generated ones.
    sizes: dict[str, list[int]]  # For each flexible dim.
    allowed_sizes: dict[str, str]  # As `--dim` spells them.
    largest_input: float | None  # The largest magnitude that held. None if no input is a signal, or none held.
    failing_input: float | None  # The least larger magnitude that was tried and did not hold.

    def __str__(self) -> str:
        generated = [f"generated inputs ({', '.join(self.kinds)})"] if self.kinds else []
        return " and ".join(["your inputs", *generated] if self.inputs == "yours" else generated)

    @property
    def lines(self) -> list[str]:
        tried = [f"{name}={','.join(map(str, n))} of {self.allowed_sizes[name]}" for name, n in self.sizes.items()]
        more = f"; and {len(tried) - _MOST_DIMS} more" if len(tried) > _MOST_DIMS else ""
        lines = [f"Sizes tried: {'; '.join(tried[:_MOST_DIMS])}{more}."] if tried else []
        if self.largest_input is not None:
            beyond = "Nothing larger was tried"
            if self.failing_input is not None:
                beyond = f"At ±{self.failing_input:.5g}, the next size tried, it did not: pass such a sample to convert"
            lines.append(f"It held for inputs up to ±{self.largest_input:.5g}. {beyond}.")
        return lines


@dataclass(frozen=True)
class Measurement:
    """The outcome of choosing the precision: the package's figures, and notes on what was scaled or kept in fp32."""

    passed: bool | None  # None if the package was not run.
    outputs: dict[str, Figures] = field(default_factory=dict)  # Each in its worst case.
    coverage: Coverage | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Verification:
    passed: bool
    min_snr: float
    reference: str  # "ONNX Runtime" or "the graph evaluator".
    runtime: str  # "simulator" or "coreml".
    cases: list[str]
    outputs: dict[str, Figures]  # Each in its worst case.
    first_bad_node: Divergence | None
    notes: list[str]
    coverage: Coverage
    unstirred: list[str]  # Outputs that were empty, all zeros or NaN in every case.
    compute_units: str | None = None
    max_kl: float | None = None  # A language model's, if that is part of the goal.
    goal: str = ""  # In words.

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def verdict(self) -> str:
        where = describe_run(self.runtime, self.compute_units)
        if self.passed and all(figures.random for figures in self.outputs.values()):
            return f"The package runs {where}, but every output is random, so no values were compared"
        agrees = "agrees" if self.passed else "does not agree"
        return f"The package, run {where}, {agrees} with {self.reference} to {self.goal} on {self.coverage}"

    def __str__(self) -> str:
        width = max(map(len, self.outputs), default=0)
        lines = [f"{'PASS' if self.passed else 'FAIL'}  {self.verdict} ({counted(len(self.cases), 'case')})."]
        for name, found in self.outputs.items():
            lines.append(f"  {name:<{width}}  {found}" + (f"  [{found.case}]" if len(self.cases) > 1 else ""))
        if self.first_bad_node:
            lines.append(f"First node to diverge: {self.first_bad_node}")
        return "\n".join([*lines, *self.coverage.lines, *self.notes])
