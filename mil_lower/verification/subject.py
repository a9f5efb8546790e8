"""A package paired with its source model, so that both take and give the same names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from mil_lower.converters.reference import Step, state_key
from mil_lower.converters.source import Source
from mil_lower.graph.types import Array
from mil_lower.package.manifest import Signature
from mil_lower.package.migration import with_state_types
from mil_lower.package.packing import input_types, pack, pack_inputs, unpack, unpack_outputs
from mil_lower.package.program import Function
from mil_lower.package.reading import SavedPackage
from mil_lower.package.records import Record
from mil_lower.runtime.model import RUNTIMES
from mil_lower.samples.probes import side_by_side
from mil_lower.samples.spool import Spool, Spooled
from mil_lower.simulator import Call, Simulator, UndefinedError
from mil_lower.simulator.execution import Observer
from mil_lower.workflow.data import Memory
from mil_lower.workflow.memories import HostMemories, with_copies
from mil_lower.workflow.sight import FEATURES
from mil_lower.workflow.streams import until_end


@dataclass
class _Memory:
    """What one run carries from call to call."""

    state: Any = None
    held: HostMemories | None = None
    passed: Mapping[str, Array] = field(default_factory=dict)  # To the last call.
    taken: dict[str, Array] = field(default_factory=dict)  # The outputs so far that later calls take.


@dataclass
class Subject:
    package: SavedPackage
    source: Source
    record: Record
    signatures: Mapping[str, Signature]  # Without the memories.
    foreign: bool = False  # Another tool made the package.
    compute_units: str | None = None
    _engines: dict[tuple[str, str], Any] = field(default_factory=dict, init=False)

    def run(self, steps: Sequence[Step], runtime: str, observe: Observer | None = None) -> Iterator[dict[str, Array]]:
        """The outputs of each step, and the states. In the simulator, `observe` sees the tensors inside."""
        memory = _Memory()
        for step in steps:
            (found,) = self._call([(step, memory)], runtime, observe)
            if isinstance(found, UndefinedError):
                raise found
            yield found

    def recording(self, steps: Sequence[Step]) -> Iterator[tuple[Step, dict[str, Array]]]:
        """Each step with the memories that the host passes to it, and what the simulator writes to those."""
        memory, written = _Memory(), {one.output for one in self._memories.values()} - {None}
        for step in steps:
            if not written:
                yield step, {}
                continue
            inputs = self._inputs(step, memory, "simulator")
            whole = replace(step, inputs={**step.inputs, **{name: x.copy() for name, x in memory.passed.items()}})
            found = self._results(step, memory, self.engine("simulator", step.function).predict(inputs, memory.state))
            yield whole, {name: array for name, array in found.items() if name in written}

    def run_together(
        self, runs: Sequence[Sequence[Step]], runtime: str
    ) -> list[tuple[Sequence[dict[str, Array]], UndefinedError | None]]:
        """As `run`, with the runs side by side. For each, its results and any error that stopped it."""
        spool, memories, errors = Spool(), {n: _Memory() for n in range(len(runs))}, dict[int, UndefinedError]()
        results: list[Spooled[dict[str, Array]]] = [spool.hold() for _ in runs]
        for due in side_by_side(runs, "Running the package"):
            calls = {n: (step, memories[n]) for n, step in due.items() if n not in errors}
            for n, found in zip(calls, self._call(list(calls.values()), runtime) if calls else (), strict=True):
                if isinstance(found, UndefinedError):
                    errors[n] = found
                else:
                    results[n].append(found)
            del calls
            memories = {n: memory for n, memory in memories.items() if len(results[n]) < len(runs[n])}
        return [(found, errors.get(n)) for n, found in enumerate(results)]

    def _call(
        self, due: Sequence[tuple[Step, _Memory]], runtime: str, observe: Observer | None = None
    ) -> Iterator[dict[str, Array] | UndefinedError]:
        """Steps of one function. Core ML keeps a detector's candidates to itself, so they come from the simulator."""
        signature = self.signatures[name := due[0][0].function]
        calls = [Call(self._inputs(step, memory, runtime), memory.state, observe) for step, memory in due]
        if runtime == "simulator" or signature.detector:
            outputs = self.engine("simulator", name).run_programs(calls)
        else:
            outputs = [self.engine(runtime, name).predict(call.inputs, call.state) for call in calls]
        for step, memory in due:
            found = outputs.pop(0)
            yield found if isinstance(found, UndefinedError) else self._results(step, memory, found)

    def _inputs(self, step: Step, memory: _Memory, runtime: str) -> dict[str, Any]:
        """The package reads the memories and the outputs that it wrote itself, as it will in an app."""
        signature, memories = self._stored[step.function], self._memories
        if not step.continues or memory.held is None:
            memory.held, memory.taken, memory.state = HostMemories(memories), {}, None
        if signature.states and memory.state is None:
            memory.state = self.engine(runtime, step.function).make_state()
        for port in (port for port in signature.states if port.name in step.state):
            memory.state.write_state(port.feature, pack(port, step.state[port.name]))
        for name in (name for name in memories if step.skips_from and memories[name].appends):
            repeated = partial(with_copies, filled=step.skips_from, spans=memories[name].spans)
            if memories[name].output:
                memory.held.arrays[name] = repeated(memory.held.arrays[name])
            elif runtime == "simulator":
                memory.state.rearrange(name, repeated)
            else:
                memory.state.write_state(name, repeated(memory.state.read_state(name)))
        memory.passed = memory.held.inputs(input_types(signature))
        takes = self._takes.get(step.function, ())
        # What is not finite has failed already, and would hide how the later call does.
        own = {name: x for name, x in memory.taken.items() if name in takes and np.isfinite(x).all()}
        for name, rows in step.picks.items():
            if np.isfinite(made := memory.taken.get(name, np.array(np.nan))).all():
                own[name] = np.where(rows[:, None] < 0, 0, made[:, rows])
        return pack_inputs(signature, {**step.inputs, **own, **memory.passed})

    def _results(self, step: Step, memory: _Memory, found: Mapping[str, Any]) -> dict[str, Array]:
        signature = self._stored[step.function]
        if self.foreign:
            results = {port.name: np.asarray(found[port.feature]) for port in signature.outputs}
        else:
            results = unpack_outputs(signature, found)
        for port in (port for port in signature.states if port.name not in self._memories):
            results[state_key(port.name)] = unpack(port, memory.state.read_state(port.feature))
        if (stream := self.record.workflow.stream) and not stream.padding:
            results |= until_end(stream, results, step.after_end)
        if memory.held:
            memory.held.store(step.inputs, results)
        memory.taken |= {name: results[name] for takes in self._takes.values() for name in takes if name in results}
        return results

    @property
    def shares_names(self) -> bool:
        """Whether the ops are sure to be named for the source's nodes. A checkpoint can be read in several ways."""
        recorded, read = self.record.workflow.architecture, self.source.workflow.architecture
        return not self.foreign and not (recorded and recorded == read)

    @cached_property
    def _takes(self) -> dict[str, list[str]]:
        workflow = self.record.workflow
        looks = {workflow.generate.look.name: [FEATURES]} if workflow.generate and workflow.sight else {}
        return {call.function: call.takes for call in workflow.calls} | looks

    @cached_property
    def _memories(self) -> Mapping[str, Memory]:
        """As the package holds them, like `_stored`."""
        manifest, function = self.package.manifest, self.record.workflow.functions[0]
        return manifest.record_of(function).workflow.memories if manifest else {}

    @cached_property
    def _stored(self) -> dict[str, Signature]:
        """As the package holds them, which is settled only when it is built."""
        stored = self.package.manifest.functions if self.package.manifest else self.signatures
        return {
            name: replace(stored[name], states=with_state_types(stored[name].states, graph.states))
            for name, graph in self.source.functions.items()
        }

    def engine(self, runtime: str, function: str) -> Any:
        if (key := (runtime, function)) not in self._engines:
            make = partial(Simulator, keep_weights=False) if runtime == "simulator" else RUNTIMES[runtime]
            self._engines[key] = make(self.package, self.function_name(function), self.compute_units)
        return self._engines[key]

    def function(self, name: str) -> Function:
        functions = self.package.program.functions
        return functions.get(name) or next(iter(functions.values()))

    def variables(self, function: str) -> set[str]:
        """The names of the tensors that a function computes, outside its branches and loops."""
        return {value.name for op in self.function(function).body.ops if not op.is_constant for value in op.outputs}

    def function_name(self, function: str) -> str | None:
        return function if self.package.program.is_multifunction and not self.foreign else None

    def packed(self, step: Step) -> dict[str, Any]:
        return pack_inputs(self._stored[step.function], step.inputs)
