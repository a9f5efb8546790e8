"""A `Check` as the `Verification` that users get. Tracing runs both sides again, so it is done only when needed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from mil_lower.comparison.arrays import Figures
from mil_lower.comparison.judging import Demand
from mil_lower.comparison.objects import OBJECTS
from mil_lower.comparison.results import Divergence, Verification
from mil_lower.converters.reference import Step, state_key
from mil_lower.graph.core import nested
from mil_lower.graph.phrases import first_few
from mil_lower.package.names import identifier
from mil_lower.samples.coverage import coverage
from mil_lower.samples.probes import Probe
from mil_lower.verification.checking import Check
from mil_lower.verification.diagnosis import diagnose, first_drop, states_at_fault
from mil_lower.verification.outcomes import Allowance, Finding
from mil_lower.verification.pairing import not_its_own
from mil_lower.verification.tracing import Trace, span, trace


class Verdict:
    def __init__(self, check: Check) -> None:
        self.check, self.subject = check, check.subject

    def result(self) -> Verification:
        check, notes, outputs = self.check, list(self._notes()), self._outputs()
        goal, kinds = check.goals[check.first.is_yours], [check.judge(name, check.first).kind for name in outputs]
        held = {probe: all(one.figures.passed for one in found) for probe, found in check.by_probe.items()}
        is_allowed = set(check.allowances.values()) != {Allowance.NONE}
        or_itself = ", or as well as that agrees with itself," if is_allowed else ""
        return Verification(
            passed=check.agrees and not check.unfit,
            min_snr=goal.min_snr,
            reference=check.expected.reference.name,
            runtime=check.runtime,
            cases=[label for probe in held if probe.demand is not Demand.NONE for label in _labels(probe)],
            outputs=outputs,
            first_bad_node=None if check.agrees else self._divergence(notes),
            notes=notes,
            coverage=coverage(held, self.subject.signatures),
            unstirred=check.expected.blank_outputs,
            compute_units=self.subject.compute_units,
            max_kl=goal.max_kl,
            goal=goal.describe(min(kinds, key=lambda kind: (kind != "tokens", kind != "embedding"))) + or_itself,
        )

    def _outputs(self) -> dict[str, Figures]:
        """The figures to show for each output: a failure, or else the worst ordinary case, preferring the user's."""
        worst: dict[str, Finding] = {}
        for finding in self.check.findings:
            name = finding.figures.name
            worst[name] = min(worst.get(name, finding), finding, key=_importance)
        return {name: one.figures for name, one in worst.items()} | {one.name: one for one in self.check.unfit}

    def _notes(self) -> Iterator[str]:
        check = self.check
        yield from (*check.expected.notes, *check.notes)
        if check.runtime != "simulator" and any(signature.detector for signature in self.subject.signatures.values()):
            yield f"Core ML shows only the {OBJECTS}, so the candidates before them are the simulator's."
        if "replay" in vars(check) and check.replay.flips:
            node, share = max(check.replay.flips.items(), key=lambda pair: pair[1])
            yield (
                f"Near a tie, up to {share:.2%} of the results of {node.origin} fell the other way. "
                "The figures are for the source's decisions there."
            )
        if Allowance.TIES in check.allowances.values():
            yield "Near ties move the source's own results, and the package was allowed about as much."
        if unsteady := [probe for probe, allowance in check.allowances.items() if allowance is Allowance.ROUNDING]:
            where = first_few([probe.label for probe in unsteady])
            yield f"On {where} the source magnifies its own rounding, and the package may do as much."
        if any(probe.skips for probe in check.by_probe):
            yield "The end of the context was judged against the graph evaluator, on a cache of repeated rows."

    @cached_property
    def focus(self) -> Finding:
        """The worst output of the first step that fails, or else of any ordinary step."""
        findings = self.check.findings
        if (failed := next((one for one in findings if not one.figures.passed), None)) is not None:
            found = [one for one in findings if one[:2] == failed[:2]]
        else:
            found = [one for one in findings if one.probe.demand is Demand.FULL]
        return min(found, key=lambda one: one.figures.rank)

    @cached_property
    def _steps(self) -> Sequence[Step]:
        return self.check.expected.until(self.focus.probe, self.focus.end).steps

    @cached_property
    def readings(self) -> Trace:
        return {} if self.subject.foreign else self._trace(self._steps)

    def _trace(self, steps: Sequence[Step]) -> Trace:
        return trace(self.subject, self.check.expected.reference_for(self.focus.probe), steps)

    def check_same_model(self) -> None:
        """Raises if the package is of another model with the same inputs and outputs, as its ops' names show."""
        first = self.check.by_probe.get(self.check.first, ())
        if not self.subject.shares_names or all(one.figures.passed for one in first):
            return
        name = self._steps[-1].function
        graph, signature = self.subject.source.functions[name], self.subject.signatures[name]
        ours = {identifier(node.origin.name) for node in nested(graph.nodes) if node.origin}
        ports = {identifier(port.name) for port in (*signature.inputs, *signature.outputs, *signature.states)}
        ports |= set(map(identifier, graph.states))
        ops = self.subject.function(name).ops
        theirs = {op.source for op in ops if not op.is_constant and op.source != op.type} - ports
        if len(strange := sorted(theirs - ours)) > len(theirs) / 2:
            raise not_its_own(self.subject.package, f"its ops come from nodes that the model lacks, as '{strange[0]}'")

    def _divergence(self, notes: list[str]) -> Divergence | None:
        if self.subject.foreign:
            notes.append("Another tool made this package, so its tensors cannot be traced to the model's nodes.")
            return None
        if self.check.runtime != "simulator" and Check(self.subject, self.check.expected).agrees:
            notes.append("The same program agrees in the simulator, so the difference arises in Core ML on this Mac.")
            return None
        name, min_snr = self._steps[-1].function, self.check.goals[self.focus.probe.is_yours].min_snr
        graph = self.subject.source.functions[name]
        results = graph.outputs | {state_key(name): value for name, value in graph.updates.items()}
        if (failed := results.get(self.focus.figures.name)) is None:
            return None
        if (drop := first_drop(self.readings, failed, min_snr)) is None:
            return None
        inherited = (self._in_writer(state, min_snr) for state in states_at_fault(graph, self.readings, drop))
        return next(filter(None, inherited), None) or diagnose(self.subject, name, self.readings, drop)

    def _in_writer(self, state: str, min_snr: float) -> Divergence | None:
        """Where the last step that wrote a state goes wrong, as an encoder does for its decoder."""
        for count, step in reversed(list(enumerate(self._steps, 1))):
            if (update := self.subject.source.functions[step.function].updates.get(state)) is not None:
                readings = self._trace(self._steps[:count])
                worst = min(span(update, readings)[1], key=lambda reading: reading.snr_db, default=None)
                drop = first_drop(readings, worst.value, min_snr) if worst and worst.snr_db < min_snr else None
                return diagnose(self.subject, step.function, readings, drop) if drop else None
        return None


def _importance(finding: Finding) -> tuple[bool, int, bool, tuple[bool, float]]:
    return finding.figures.passed, -finding.probe.demand, not finding.probe.given, finding.figures.rank


def _labels(probe: Probe) -> list[str]:
    return [f"{probe.label}, {len(probe.steps):,} steps"] if probe.stretch > 1 else [s.label for s in probe.steps]
