"""Running `torch.export` on a module, and leaving the module as it was."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.export import Dim, ExportedProgram

from mil_lower.converters.torch_import.aliases import ExportedAliases
from mil_lower.converters.torch_import.decisions import Decision, noting_decisions
from mil_lower.converters.torch_import.eval_mode import EvalMode, Unprepared
from mil_lower.converters.torch_import.examples import Call
from mil_lower.converters.torch_import.failures import quietly, reported
from mil_lower.converters.torch_import.origins import WRAPPED, brief
from mil_lower.converters.torch_import.private import export_patches
from mil_lower.converters.torch_import.questions import Again, Interview, Lessons, Site, Way, settle
from mil_lower.converters.torch_import.scripts import following_script_functions
from mil_lower.converters.torch_import.snapshot import Change, Snapshot
from mil_lower.converters.torch_import.stand_ins import StandIns
from mil_lower.converters.torch_import.structure import WITNESS, named_outputs
from mil_lower.converters.torch_import.tape import Tape
from mil_lower.converters.torch_import.watching import Shortcut, Watch
from mil_lower.graph import dims
from mil_lower.graph.dims import Shape, Symbol
from mil_lower.graph.errors import InvalidError, UnsupportedError


class Trace(NamedTuple):
    program: ExportedProgram
    sizes: dict[Symbol, int]  # Of the flexible dims, as they were traced.
    decisions: list[Decision]
    assigns: bool  # Whether the module changed an attribute that is not a buffer.
    shortcuts: list[Shortcut]
    settled: set[str]  # The buffers whose numbers chose its way.
    untraced: list[Change]  # What only the other sides of its questions assign.


class _Outlined(BaseException):
    """Ends an export of which only the outline is needed."""


@dataclass
class _Export:
    """One run of `torch.export`. PyTorch restores a module's attributes and lists, but not this object."""

    interview: Interview
    lessons: Lessons
    stored: Mapping[str, torch.Tensor]
    decisions: list[Decision]
    is_needed: bool
    may_drop: bool
    assigns: bool = False
    changes: list[Change] = field(default_factory=list)
    outline: Any = None
    settled: set[str] = field(default_factory=set)
    shortcuts: list[Shortcut] = field(default_factory=list)

    def run(self, flat: Flat, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        module, inputs = getattr(flat, WRAPPED), dict(zip(flat.call.tensors, tensors, strict=True))
        fakes = inputs | registered(module)
        tape = Tape((path, fakes[path], real) for path, real in self.stored.items())
        watch = Watch(tape, self.interview, inputs)
        before, aliases = Snapshot(module), ExportedAliases(flat.mode.buffers, module)
        is_flexible = any(isinstance(size, torch.SymInt) for tensor in tensors for size in tensor.shape)
        with (
            self.lessons.numbers.replaced(),
            noting_decisions(self.decisions) if is_flexible else nullcontext(),
            tape.sizes.answering(partial(self.interview.answer, tape)),
            following_script_functions(),
            StandIns(),
            watch if self.may_drop else nullcontext(),
            aliases,
        ):
            outputs = _output_tensors(flat.call.on(module, tensors))
        if parted := aliases.parted(before):
            raise Unprepared(partial(flat.mode.separate, parted))
        outputs = aliases.write_assigned(before, outputs)
        flat.mode.has_aliases |= bool(aliases.used)
        self.changes = before.changes()
        self.assigns = bool(self.changes or flat.mode.written_counters())
        before.restore()
        self.settled = tape.paths_read()
        if self.settled and (changing := self.settled & tape.paths_written()):
            self.lessons.changing |= changing
            raise Again
        self.outline = tape.outline(outputs) if self.interview.questions else None
        if not self.is_needed:
            raise _Outlined

        def witness(item: Any) -> str:
            outputs[name := f"{WITNESS}{len(outputs)}"] = _output_tensor("", item)
            return name

        if self.may_drop:
            self.shortcuts = watch.shortcuts(list(outputs.values()), {change.path for change in self.changes}, witness)
        return outputs


class Flat(torch.nn.Module):
    """A module as a function from a row of tensors to tensors by name. Call it within `mode.entered()`.

    `fixed` has the inputs that are constants.
    """

    def __init__(self, module: torch.nn.Module, call: Call, fixed: Mapping[str, torch.Tensor] | None = None) -> None:
        super().__init__()
        self.add_module(WRAPPED, module)
        self.call, self.mode, self.lessons, self.training = call, EvalMode(module), Lessons(), False
        # An export would take tensors in an attribute for the module's own.
        self.fixed: Callable[[], dict[str, torch.Tensor]] = lambda: dict(fixed or {})
        self.export: _Export | None = None

    def forward(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.export is not None:
            return self.export.run(self, tensors)
        return _output_tensors(self.call.on(getattr(self, WRAPPED), tensors))


def registered(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def _output_tensors(result: Any) -> dict[str, torch.Tensor]:
    outputs = {name: _output_tensor(name, item) for name, item in named_outputs(result).items()}
    if not outputs:
        raise InvalidError("the module returns no tensor")
    return outputs


def _output_tensor(name: str, item: Any) -> torch.Tensor:
    if isinstance(item, torch.Tensor):
        return item
    for kinds, dtype in (
        (bool | torch.SymBool, torch.bool),
        (int | torch.SymInt, torch.int64),
        (float | torch.SymFloat, torch.float32),
    ):
        if isinstance(item, kinds):
            return torch.scalar_tensor(item, dtype=dtype)
    advice = "add 'use_cache': False to inputs" if "Cache" in type(item).__name__ else "return only tensors"
    raise UnsupportedError(f"output '{name}' is a {type(item).__name__}, which a package cannot return: {advice}")


def traced_sizes(call: Call, shapes: Mapping[str, Shape]) -> dict[Symbol, int]:
    """The size at which each flexible dim is traced: the sample's if it can be. PyTorch would fix a size of 1."""
    sizes: dict[Symbol, int] = {}
    for name, tensor in call.tensors.items():
        if len(shapes[name]) != tensor.ndim:
            raise InvalidError(f"input '{name}' is given shape {dims.show(shapes[name])}, but is {list(tensor.shape)}")
        for symbol, size in dims.solve(shapes[name], tensor.shape).items():
            allowed = [n for n in symbol.choices if n > 1] or [min(max(size, symbol.low, 2), symbol.high)]
            sizes.setdefault(symbol, min(allowed, key=lambda n: abs(n - size)))
    return sizes


def export(
    flat: Flat,
    shapes: Mapping[str, Shape],
    sizes: dict[Symbol, int] | None = None,
    may_drop: bool = True,
) -> Trace:
    """Flexible axes are left to PyTorch to reason about. `guards.py` then checks what it assumed of them.

    With `may_drop`, the trace may leave out shortcuts, which the caller must check.
    """
    sizes = sizes or traced_sizes(flat.call, shapes)
    blanks = {name: t.new_zeros(dims.substitute(shapes[name], sizes)) for name, t in flat.call.tensors.items()}
    axes = tuple([Dim.STATIC if isinstance(n, int) else Dim.AUTO for n in shapes[name]] for name in blanks)
    flexible = (axes,) if any(Dim.AUTO in some for some in axes) else None
    decisions: list[Decision] = []
    untraced: dict[str, Change] = {}
    own: set[str] = set()

    def attempt(given: Mapping[Site, bool], is_needed: bool) -> Way:
        interview = Interview(given, flat.lessons)
        with flat.mode.exporting(), quietly(), export_patches():
            stored = flat.fixed() | registered(flat.mode.module)
            flat.export = run = _Export(interview, flat.lessons, stored, decisions, is_needed, may_drop)
            try:
                program = torch.export.export(flat, tuple(blanks.values()), dynamic_shapes=flexible, strict=False)
            except _Outlined:
                untraced.update((change.path, change) for change in run.changes)
                return Way(interview, run.outline)
            except (Exception, SystemExit) as error:
                return Way(interview, brief(error), error=error, is_rejected=interview.is_check(error))
            finally:
                flat.export = None
        own.update(change.path for change in run.changes)
        trace = Trace(program, sizes, decisions, run.assigns, run.shortcuts, run.settled, [])
        return Way(interview, run.outline, trace)

    while True:
        try:
            way = settle(attempt, may_drop)
        except Again:
            for found in (decisions, untraced, own):
                found.clear()
            continue
        if way.error is not None:
            with reported("PyTorch cannot export the module"):
                raise way.error
        return way.result._replace(untraced=[change for path, change in untraced.items() if path not in own])
