"""A read-only view of a saved program, in which each op sees the types and small constants of its operands."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from mil_lower.apple import MIL_pb2, Model_pb2

_DTYPES = {
    number: name.lower().replace("bfloat", "bf").replace("float", "fp") for name, number in MIL_pb2.DataType.items()
}
_OWN_SUFFIX = re.compile(r"(?<=.)__\d+$")


@dataclass(frozen=True)
class Finding:
    """One place where a rule of docs/coreml-rules.md applies.

    `source` is the source node of the op, or the name of the feature, or empty for the package as a whole.
    """

    rule: str
    message: str
    source: str = ""

    def __str__(self) -> str:
        where = f"'{self.source}': " if self.source else ""
        return f"{where}{self.message} (rule {self.rule})"


@dataclass(eq=False)
class Value:
    """`dtype` is None for a list or a dictionary, and a dim is None where only the run decides it."""

    name: str
    dtype: str | None = None
    shape: tuple[int | None, ...] = ()
    is_state: bool = False
    is_constant: bool = False  # Or computed from constants alone.
    literal: MIL_pb2.Value | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, with 1 for each flexible dim."""
        return math.prod(1 if dim is None else dim for dim in self.shape)

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype or "")
        return self.size * (int(bits[0]) if bits else 8) // 8

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if dim is None else str(dim) for dim in self.shape)}]"


@dataclass(eq=False)
class Block:
    inputs: list[Value]
    ops: list[Op]
    outputs: list[Value]

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()

    def defined(self) -> list[Value]:
        return [*self.inputs, *(value for op in self.ops for value in op.outputs)]


@dataclass(eq=False)
class Op:
    """The parameters that an op stores as attributes, such as a constant's `val`, are among its `inputs`."""

    type: str
    source: str
    inputs: dict[str, list[Value]]
    outputs: list[Value]
    blocks: list[Block]

    @property
    def is_constant(self) -> bool:
        return self.type == "const" or self.type.startswith("constexpr_")

    def operands(self) -> Iterator[Value]:
        for values in self.inputs.values():
            yield from values

    def arg(self, parameter: str) -> Value:
        """An absent parameter reads as a constant scalar of no dtype, which breaks no rule."""
        return (self.inputs.get(parameter) or [Value(parameter, is_constant=True)])[0]

    def ints(self, parameter: str) -> list[int]:
        """Empty unless the parameter is a constant that the protobuf itself holds."""
        literal = self.arg(parameter).literal
        return [] if literal is None else list(literal.immediateValue.tensor.ints.values)

    def text(self, parameter: str) -> str:
        return _text(self.arg(parameter).literal)


@dataclass(eq=False)
class Function:
    name: str
    opset: str
    description: Model_pb2.FunctionDescription | Model_pb2.ModelDescription
    body: Block
    ops: list[Op]  # Those of nested blocks too.
    undefined: list[str] = field(default_factory=list)


def read_functions(spec: Model_pb2.Model) -> list[Function]:
    described = {description.name: description for description in spec.description.functions}
    functions = [
        _read_function(name, function, described.get(name, spec.description))
        for name, function in sorted(spec.mlProgram.functions.items())
    ]
    # mil-lower names its ops `<source node>__<k>`. In another tool's package such an ending is a coincidence.
    ops = [op for function in functions for op in function.ops]
    suffixed = [bool(_OWN_SUFFIX.search(op.source)) for op in ops if not op.is_constant]
    if any("mil_lower" in key.replace("-", "_") for key in spec.description.metadata.userDefined) or (
        2 * sum(suffixed) >= len(suffixed)
    ):
        for op in ops:
            op.source = _OWN_SUFFIX.sub("", op.source)
    return functions


def in_rule_order(findings: Iterable[Finding]) -> list[Finding]:
    """Without repeats, which arise where functions share a source node."""
    return sorted(dict.fromkeys(findings), key=lambda finding: (finding.rule[0], int(finding.rule[1:])))


def _read_function(name: str, function: MIL_pb2.Function, description: Model_pb2.FunctionDescription) -> Function:
    scope: dict[str, Value] = {}
    undefined: list[str] = []

    def look_up(name: str) -> Value:
        if name not in scope:
            undefined.append(name)
            return Value(name, is_constant=True)
        return scope[name]

    def read_op(op: MIL_pb2.Operation) -> Op:
        inputs = {
            parameter: [look_up(bound.name) if bound.name else _literal(bound.value) for bound in argument.arguments]
            for parameter, argument in op.inputs.items()
        }
        outputs = [_value(output.name, output.type) for output in op.outputs]
        name = _text(op.attributes.get("name")) or (outputs[0].name if outputs else op.type)
        read = Op(op.type, name, inputs, outputs, [read_block(block, block.inputs) for block in op.blocks])
        if read.is_constant:
            inputs.update({key: [_literal(value)] for key, value in op.attributes.items() if key != "name"})
        is_constant = not read.blocks and all(operand.is_constant for operand in read.operands())
        for output in outputs:
            output.is_constant = is_constant
            output.literal = read.arg("val").literal if op.type == "const" else None
        return read

    def read_block(block: MIL_pb2.Block, named_inputs: Iterable[MIL_pb2.NamedValueType]) -> Block:
        shadowed: dict[str, Value | None] = {}

        def define(values: list[Value]) -> list[Value]:
            for value in values:
                shadowed.setdefault(value.name, scope.get(value.name))
                scope[value.name] = value
            return values

        inputs = define([_value(named.name, named.type) for named in named_inputs])
        ops = []
        for op in block.operations:
            ops.append(read_op(op))
            define(ops[-1].outputs)
        outputs = [look_up(name) for name in block.outputs]
        for name, outer in shadowed.items():
            if outer is None:
                del scope[name]
            else:
                scope[name] = outer
        return Block(inputs, ops, outputs)

    body = read_block(function.block_specializations.get(function.opset, MIL_pb2.Block()), function.inputs)
    return Function(name, function.opset, description, body, list(body.walk()), undefined)


def _value(name: str, declared: MIL_pb2.ValueType) -> Value:
    is_state = declared.HasField("stateType")
    if is_state:
        declared = declared.stateType.wrappedType
    if not declared.HasField("tensorType"):
        return Value(name, is_state=is_state)
    tensor = declared.tensorType
    shape = tuple([dim.constant.size if dim.HasField("constant") else None for dim in tensor.dimensions])
    return Value(name, _DTYPES.get(tensor.dataType, "unknown"), shape, is_state)


def _literal(literal: MIL_pb2.Value) -> Value:
    value = _value("", literal.type)
    value.is_constant, value.literal = True, literal
    return value


def _text(literal: MIL_pb2.Value | None) -> str:
    return "" if literal is None else "".join(literal.immediateValue.tensor.strings.values)
