"""Turns the protobuf of a function into steps: finds kernels, decodes constants and binds them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

from mil_lower.apple import MIL_pb2
from mil_lower.graph.errors import UnsupportedError
from mil_lower.package.reading import SavedPackage, damaged
from mil_lower.simulator.constants import Constants
from mil_lower.simulator.execution import Block, Step, Values, plan_memory
from mil_lower.simulator.registry import OPSETS, find_kernel
from mil_lower.simulator.tensors import TensorType, tensor_type


@dataclass(frozen=True)
class _Variable:
    name: str
    declared: TensorType | None
    constant: Callable[[], Any] | None = None
    """Decodes it, so that the parts of a compressed weight need not be kept."""
    key: Hashable = None
    """Equal for equal constants, in whichever function."""


_Scope = dict[str, _Variable]


def prepare(package: SavedPackage, function: MIL_pb2.Function) -> Block:
    if function.opset not in OPSETS:
        raise UnsupportedError(
            f"{package.path} uses the opset {function.opset!r}, and the simulator knows only {', '.join(OPSETS)} "
            "(iOS15 to iOS26). Convert it for an older target."
        )
    if function.opset not in function.block_specializations:
        raise damaged(package.path, f"a function has no body for its opset {function.opset}")
    body, ios = function.block_specializations[function.opset], OPSETS[function.opset]
    unknown = sorted(op for op in set(_op_types(body)) - {"const"} if find_kernel(op, ios) is None)
    if unknown:
        raise UnsupportedError(
            f"{package.path} uses ops that the simulator does not have for iOS{ios}: {', '.join(unknown)}. "
            "Run it with Core ML on a Mac."
        )
    scope = {given.name: _Variable(given.name, tensor_type(given.type)) for given in function.inputs}
    states = [given.name for given in function.inputs if given.type.HasField("stateType")]
    return _Preparer(package, ios).block(body, scope, states)


def _op_types(block: MIL_pb2.Block) -> Iterator[str]:
    for operation in block.operations:
        yield operation.type
        for inner in operation.blocks:
            yield from _op_types(inner)


class _Preparer:
    def __init__(self, package: SavedPackage, ios: int) -> None:
        self.package = package
        self.ios = ios
        self.constants = Constants(package)

    def block(self, block: MIL_pb2.Block, outer: _Scope, states: Sequence[str] = ()) -> Block:
        inputs = [given.name for given in block.inputs]
        scope = outer | {given.name: _Variable(given.name, tensor_type(given.type)) for given in block.inputs}
        steps: list[Step] = []
        captures: set[str] = set()
        defined = set(inputs)
        for operation in block.operations:
            if operation.type == "const":
                if len(operation.outputs) != 1 or "val" not in operation.attributes:
                    raise damaged(self.package.path, "a const has no value")
                name = operation.outputs[0].name
                scope[name] = self._literal(operation.attributes["val"], name, self.constants.shared)
            elif operation.type.startswith("constexpr_"):
                scope.update(self._constexpr(operation, scope))
            else:
                step = self._step(operation, self._arguments(operation, scope), scope)
                captures |= step.reads - defined
                defined.update(name for name, _ in step.outputs)
                scope.update({name: _Variable(name, declared) for name, declared in step.outputs})
                steps.append(step)

        outputs = [self._find(name, scope) for name in block.outputs]
        constant_outputs = {output.name: output.constant() for output in outputs if output.constant}
        captures |= set(block.outputs) - defined - set(constant_outputs)
        plan_memory(steps, block.outputs, states)
        return Block(inputs, steps, list(block.outputs), constant_outputs, captures)

    def _find(self, name: str, scope: _Scope) -> _Variable:
        if name not in scope:
            raise damaged(self.package.path, f"its program uses {name!r} without defining it")
        return scope[name]

    def _literal(self, value: MIL_pb2.Value, name: str, decode: Callable[[MIL_pb2.Value], Any]) -> _Variable:
        return _Variable(name, tensor_type(value.type), partial(decode, value), value.SerializeToString())

    def _arguments(self, operation: MIL_pb2.Operation, scope: _Scope) -> dict[str, list[_Variable]]:
        return {
            parameter: [
                self._literal(binding.value, "", self.constants.decode)
                if binding.HasField("value")
                else self._find(binding.name, scope)
                for binding in argument.arguments
            ]
            for parameter, argument in operation.inputs.items()
        }

    def _constexpr(self, operation: MIL_pb2.Operation, scope: _Scope) -> _Scope:
        arguments = self._arguments(operation, scope)
        # Before iOS18 the arguments of these ops are saved as attributes.
        for parameter, value in operation.attributes.items():
            if parameter != "name":
                arguments[parameter] = [self._literal(value, "", self.constants.decode)]
        if not all(variable.constant for variables in arguments.values() for variable in variables):
            raise damaged(self.package.path, f"a {operation.type} has an argument that is not constant")
        key = (
            operation.type,
            frozenset((parameter, *(v.key for v in variables)) for parameter, variables in arguments.items()),
            *(output.type.SerializeToString() for output in operation.outputs),
        )

        def expand(index: int) -> Any:
            if key not in self.constants.decoded:
                self.constants.decoded[key] = self._step(operation, arguments, scope).run({})
            return self.constants.decoded[key][index]

        return {
            output.name: _Variable(output.name, tensor_type(output.type), partial(expand, index), (key, index))
            for index, output in enumerate(operation.outputs)
        }

    def _step(self, operation: MIL_pb2.Operation, arguments: dict[str, list[_Variable]], scope: _Scope) -> Step:
        kernel = find_kernel(operation.type, self.ios)
        assert kernel is not None
        step = Step(operation.type, kernel, [(output.name, tensor_type(output.type)) for output in operation.outputs])
        step.blocks = [self.block(inner, scope) for inner in operation.blocks]
        step.reads.update(*(inner.captures for inner in step.blocks))

        given = {*arguments, *(["blocks"] if step.blocks else [])}
        if unknown := sorted(given - set(kernel.parameters)):
            raise UnsupportedError(
                f"{step} has parameters that the simulator does not know for iOS{self.ios}: {', '.join(unknown)}. "
                "Run the package with Core ML on a Mac."
            )
        if missing := [
            name for name, parameter in kernel.parameters.items() if parameter.required and name not in given
        ]:
            raise damaged(self.package.path, f"{step} lacks {', '.join(missing)}")
        for parameter, variables in arguments.items():
            self._bind(step, parameter, variables)

        types = [variable.declared for variables in arguments.values() for variable in variables]
        step.rounds = not kernel.exact or any(t is not None and t.name == "float32" for t in types)
        return step

    def _bind(self, step: Step, name: str, variables: list[_Variable]) -> None:
        parameter = step.kernel.parameters[name]
        if not parameter.variadic and len(variables) != 1:
            raise damaged(self.package.path, f"{step} has {len(variables)} values for {name}")
        fetchers = [_fetcher(variable, parameter.convert) for variable in variables]
        fetch = (lambda values: [each(values) for each in fetchers]) if parameter.variadic else fetchers[0]
        computed = [variable.name for variable in variables if variable.constant is None]
        step.reads.update(computed)
        if not computed:
            try:
                step.constants[name] = fetch({})
            except ValueError as error:
                raise damaged(self.package.path, f"{step} needs a single number for {name}") from error
        elif parameter.variadic or parameter.convert:
            step.fetchers[name] = fetch
        else:
            step.operands[name] = computed[0]


def _fetcher(variable: _Variable, convert: Callable[[Any], Any] | None) -> Callable[[Values], Any]:
    constant = variable.constant() if variable.constant else None
    fetch: Callable[[Values], Any] = (lambda _: constant) if variable.constant else itemgetter(variable.name)
    return fetch if convert is None else lambda values: convert(fetch(values))
