"""Turns a function's ops into steps that are ready to run: finds kernels, decodes constants and binds arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

from mil_lower.graph.errors import UnsupportedError
from mil_lower.package import program
from mil_lower.package.program import Function, Op, Value
from mil_lower.package.reading import SavedPackage, damaged
from mil_lower.simulator.constants import Constants
from mil_lower.simulator.execution import FEW_ROWS, Block, Step, Values, plan_memory
from mil_lower.simulator.expansion import expand, splits_by_rows
from mil_lower.simulator.kernels import KERNELS
from mil_lower.simulator.loop_casts import spare_repeated_casts
from mil_lower.simulator.registry import OPSETS
from mil_lower.simulator.tables import TABULATED, look_up
from mil_lower.simulator.tensors import tensor_type
from mil_lower.simulator.units import Arithmetic
from mil_lower.simulator.weights import Weight, cache_of

_SMALL = 1024  # A constant of up to this many elements is decoded at once and kept, also in the frugal mode.
_LARGE = 1 << 16  # Of a table with more elements, the frugal mode decodes only the rows that a gather takes.
_STREAMED, _HUGE = 1 << 21, 1 << 25


def prepare(package: SavedPackage, function: Function, arithmetic: Arithmetic, keep_weights: bool) -> Block:
    """A function, ready to run."""
    if function.opset not in OPSETS:
        raise UnsupportedError(
            f"{package.path} uses the opset {function.opset!r}, and the simulator knows only {', '.join(OPSETS)} "
            "(iOS15 to iOS26). Convert it for an older target."
        )
    if not function.has_code:
        raise damaged(package.path, f"a function has no body for its opset {function.opset}")
    ios = OPSETS[function.opset]
    if unknown := sorted(op for op in {op.type for op in function.ops} - {"const"} if KERNELS.find(op, ios) is None):
        raise UnsupportedError(
            f"{package.path} uses ops that the simulator does not have for iOS{ios}: {', '.join(unknown)}. "
            "Run it with Core ML on a Mac."
        )
    if function.undefined:
        raise damaged(package.path, f"its program uses {function.undefined[0]!r} without defining it")
    states = [value.name for value in function.body.inputs if value.is_state]
    return _Preparer(package, ios, arithmetic, keep_weights).block(function.body, states)


class _Preparer:
    def __init__(self, package: SavedPackage, ios: int, arithmetic: Arithmetic, keep_weights: bool) -> None:
        self.package = package
        self.ios = ios
        self.arithmetic = arithmetic
        self.keep_weights = keep_weights
        self.constants = Constants(package, keep_mapped=keep_weights)
        self.cache = cache_of(package, keep_weights)
        self.found: dict[Value, Weight] = {}  # The constants so far, with the results of constexpr ops.

    def block(self, block: program.Block, states: Sequence[str] = ()) -> Block:
        inputs, outputs = [value.name for value in block.inputs], [value.name for value in block.outputs]
        steps: list[Step] = []
        captures: set[str] = set()
        defined = set(inputs)
        for op in block.ops:
            if op.type == "const":
                if len(op.outputs) != 1 or op.outputs[0].literal is None:
                    raise damaged(self.package.path, "a const has no value")
            elif op.is_constant:
                self._add_constexpr(op)
            else:
                step = self._step(op)
                captures |= step.reads - defined
                defined.update(value.name for value in op.outputs)
                steps.append(step)

        constant_outputs = {
            value.name: self.cache.load(found) for value in block.outputs if (found := self._constant(value))
        }
        captures |= set(outputs) - defined - set(constant_outputs)
        plan_memory(steps, outputs, states)
        return Block(inputs, steps, outputs, constant_outputs, captures)

    def _constant(self, value: Value) -> Weight | None:
        """The value as a lazy constant. None if a step computes it."""
        if value.literal is not None and value not in self.found:
            self.found[value] = Weight(
                value.literal.key(), _shape(value), partial(self.constants.decode, value.literal)
            )
        return self.found.get(value)

    def _add_constexpr(self, op: Op) -> None:
        parts = {}
        for parameter, values in op.inputs.items():
            if len(values) != 1 or (part := self._constant(values[0])) is None:
                raise damaged(self.package.path, f"a {op.type} has an argument that is not constant")
            parts[parameter] = part
        arguments = frozenset((parameter, part.key) for parameter, part in parts.items())
        key, step = (op.type, arguments, tuple(output.type for output in op.outputs)), self._unbound_step(op)
        for index, output in enumerate(op.outputs):
            by_rows = splits_by_rows(op.type, parts, shape := _shape(output))
            self.found[output] = Weight((key, index), shape, partial(expand, step, parts, shape, index), by_rows)

    def _step(self, op: Op) -> Step:
        step = self._unbound_step(op)
        for parameter, values in op.inputs.items():
            if parameter == "x" and (table := self._table_of_rows(op)):
                step.constants[parameter] = table
            elif parameter == "weight" and (matrix := self._matrix_in_blocks(op)):
                step.constants[parameter] = matrix
            else:
                self._bind(step, parameter, values)
        reads_only_x = step.operands.keys() == {"x"} and len(step.reads) == 1
        if activation := self.arithmetic.activations.get(op):
            step.kernel = replace(step.kernel, function=activation)
        if accumulate := self.arithmetic.accumulators.get(op):
            step.constants["accumulate"] = accumulate
        elif op.type == "linear":
            step.by_rows = reads_only_x
        elif op.type in TABULATED and reads_only_x and {v.dtype for v in (op.arg("x"), *op.outputs)} == {"fp16"}:
            step.kernel, step.rounds = replace(step.kernel, function=partial(look_up, step.kernel.function)), False
        return step

    def _table_of_rows(self, op: Op) -> Weight | None:
        """The operand of a gather, if only the rows that it takes are to be decoded."""
        if self.keep_weights or op.type != "gather" or op.arg("x").size <= _LARGE:
            return None
        takes_rows = all(op.ints(name) == [0] for name in ("axis", "batch_dims") if name in op.inputs)
        return self._constant(op.arg("x")) if takes_rows else None

    def _matrix_in_blocks(self, op: Op) -> Weight | None:
        """The weight of a `linear`, if it is to be decoded a few rows at a time. Stacked calls still decode it once."""
        if self.keep_weights or op.type != "linear" or not (weight := self._constant(op.arg("weight"))):
            return None
        stacks = len(weight.shape) == 2 and 0 < op.arg("x").size < FEW_ROWS * weight.shape[1]
        return weight if weight.has_rows and math.prod(weight.shape) > (_STREAMED if stacks else _HUGE) else None

    def _unbound_step(self, op: Op) -> Step:
        kernel = KERNELS.find(op.type, self.ios)
        assert kernel is not None
        step = Step(op.type, kernel, [(output.name, tensor_type(output.type)) for output in op.outputs])
        step.blocks = [self.block(inner) for inner in op.blocks]
        if op.type == "while_loop" and len(op.blocks) == 2:
            step.blocks[1] = spare_repeated_casts(step.blocks[1], op.blocks[1])
            step.weights += [load for block in step.blocks for inner in block.steps for load in inner.weights]
        step.reads.update(*(inner.captures for inner in step.blocks))

        given = {*op.inputs, *(["blocks"] if step.blocks else [])}
        if unknown := sorted(given - set(kernel.parameters)):
            raise UnsupportedError(
                f"{step} has parameters that the simulator does not know for iOS{self.ios}: {', '.join(unknown)}. "
                "Run the package with Core ML on a Mac."
            )
        if missing := [
            name for name, parameter in kernel.parameters.items() if parameter.required and name not in given
        ]:
            raise damaged(self.package.path, f"{step} lacks {', '.join(missing)}")
        if kernel.takes_result_type:
            if len(step.outputs) != 1 or step.outputs[0][1] is None:
                raise damaged(self.package.path, f"{step} must have one tensor as its result")
            step.constants["result_type"] = step.outputs[0][1]

        # An exact op that reads fp32 and declares fp16, such as a cast, must still round. A block rounds for itself.
        step.rounds = not kernel.exact or (not op.blocks and any(value.dtype == "fp32" for value in op.operands()))
        return step

    def _bind(self, step: Step, name: str, values: list[Value]) -> None:
        """Records how `step` gets one parameter: as a constant, by a plain look-up, or through a function."""
        parameter = step.kernel.parameters[name]
        if not parameter.variadic and len(values) != 1:
            raise damaged(self.package.path, f"{step} has {len(values)} values for {name}")
        fetchers: list[Callable[[Values], Any]] = []
        computed = []
        is_fixed = not (step.blocks and parameter.variadic)  # A loop empties its list, so each run needs one.
        for value in values:
            if (weight := self._constant(value)) is None:
                computed.append(value.name)
                fetchers.append(itemgetter(value.name))
            elif math.prod(weight.shape) > _SMALL and not self.keep_weights:
                load = partial(self.cache.load, weight)
                step.weights.append(load)
                fetchers.append(_loading(load))
                is_fixed = False
            else:
                fetchers.append(_giving(self.cache.load(weight)))
        if parameter.convert:
            fetchers = [_converting(fetch, parameter.convert) for fetch in fetchers]
        fetch = (lambda values: [each(values) for each in fetchers]) if parameter.variadic else fetchers[0]
        step.reads.update(computed)
        if is_fixed and not computed:
            try:
                step.constants[name] = fetch({})
            except ValueError as error:
                raise damaged(self.package.path, f"{step} needs a single number for {name}") from error
        elif computed and not (parameter.variadic or parameter.convert):
            step.operands[name] = computed[0]
        else:
            step.fetchers[name] = fetch


def _shape(value: Value) -> tuple[int, ...]:
    return tuple(1 if dim is None else dim for dim in value.shape)


def _giving(constant: Any) -> Callable[[Values], Any]:
    return lambda _: constant


def _loading(load: Callable[[], Any]) -> Callable[[Values], Any]:
    return lambda _: load()


def _converting(fetch: Callable[[Values], Any], convert: Callable[[Any], Any]) -> Callable[[Values], Any]:
    return lambda values: convert(fetch(values))
