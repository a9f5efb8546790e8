"""A typed, read-only view of a saved ML program. No other module walks the MIL protobuf.

A `Program` has functions, a `Function` has a block, a `Block` has ops, and an `Op` reads and makes `Value`s. Names are
resolved while reading, so an op holds the very `Value` objects that earlier ops made.

Reading never fails, because the checks must be able to list a damaged program's faults. What is missing reads as
empty, and a name that nothing defines is listed in `Function.undefined`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from mil_lower.apple import MIL_pb2, Model_pb2
from mil_lower.graph.errors import InvalidError
from mil_lower.package.manifest import KEY
from mil_lower.package.stages import stages_of

Description: TypeAlias = Any
"""The protobuf that lists a function's `input`, `output` and `state` features."""

_DTYPES = {
    number: name.lower().replace("bfloat", "bf").replace("float", "fp") for name, number in MIL_pb2.DataType.items()
}
_BITS = {name: int(digits[0]) for name in _DTYPES.values() if (digits := re.search(r"\d+", name))}
_OP_NUMBER = re.compile(r"(?<=.)__\d+$")  # mil-lower names its ops `<source node>__<number>`.


class Type(NamedTuple):
    """The type of a tensor, or of the tensor that a state holds."""

    dtype: str | None = None  # As MIL spells it, such as "fp16". None for a list or a dictionary.
    shape: tuple[int | None, ...] = ()  # None for a dim that is known only at run time.
    is_state: bool = False
    has_fixed_rank: bool = True


class Blob(NamedTuple):
    """Where a weight is stored: the program's name for the file, and the offset of the weight's header in it."""

    file: str
    offset: int


@dataclass(eq=False, slots=True)
class Literal:
    """A constant as it is stored: in a weight file if it has a `blob`, and otherwise in the protobuf."""

    type: Type
    blob: Blob | None
    items: list[Literal] | None  # The elements, if the constant is a list, such as a classifier's labels.
    _message: MIL_pb2.Value

    def key(self) -> bytes:
        """Equal for literals that are stored alike, also across functions."""
        return bytes(self._message.SerializeToString(deterministic=True))

    def elements(self) -> bytes | list[Any]:
        """The flat elements of a tensor in the protobuf, which stores some dtypes, such as fp16, as packed bytes."""
        tensor = self._message.immediateValue.tensor
        field = tensor.WhichOneof("value")
        if field == "bytes":
            return bytes(tensor.bytes.values)
        return list(getattr(tensor, field).values) if field else []


@dataclass(eq=False, slots=True)
class Value:
    """An input of a block, a result of an op, or a constant written inside an op, which has no name."""

    name: str
    type: Type
    is_constant: bool = False  # Also true if it is computed from constants alone.
    literal: Literal | None = None

    @property
    def dtype(self) -> str | None:
        return self.type.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        return self.type.shape

    @property
    def is_state(self) -> bool:
        return self.type.is_state

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> int:
        """The number of elements, counting each flexible dim as 1."""
        return math.prod(1 if dim is None else dim for dim in self.shape)

    @property
    def nbytes(self) -> int:
        return (self.size * _BITS.get(self.dtype or "", 8) + 7) // 8

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if dim is None else str(dim) for dim in self.shape)}]"


@dataclass(eq=False, slots=True)
class Op:
    """One op. Parameters that are stored as attributes, such as a constant's `val`, are among its `inputs`."""

    type: str
    inputs: dict[str, list[Value]]
    outputs: list[Value]
    blocks: list[Block]
    is_constant: bool  # A `const`, or a `constexpr_*` op, which expands a compressed weight.
    _message: MIL_pb2.Operation
    _is_numbered: bool = True

    @property
    def name(self) -> str:
        stored = self._message.attributes.get("name")
        name = "" if stored is None else "".join(stored.immediateValue.tensor.strings.values)
        return name or (self.outputs[0].name if self.outputs else self.type)

    @property
    def source(self) -> str:
        """The name of the source model's node that this op came from. In another tool's package, the op's own."""
        return _OP_NUMBER.sub("", self.name) if self._is_numbered else self.name

    def operands(self) -> list[Value]:
        return [value for values in self.inputs.values() for value in values]

    def arg(self, parameter: str) -> Value:
        """The parameter's first value. An absent parameter reads as a constant scalar with no dtype."""
        return (self.inputs.get(parameter) or [Value(parameter, Type(), is_constant=True)])[0]

    def ints(self, parameter: str) -> list[int]:
        """The parameter's integers. Empty unless it is a constant that the protobuf itself holds."""
        return [element for element in self._elements(parameter) if type(element) is int]

    def text(self, parameter: str) -> str:
        """The parameter's string. Empty unless it is a constant."""
        return "".join(element for element in self._elements(parameter) if isinstance(element, str))

    def _elements(self, parameter: str) -> list[Any]:
        literal = self.arg(parameter).literal
        elements = None if literal is None else literal.elements()
        return elements if isinstance(elements, list) else []


@dataclass(eq=False, slots=True)
class Block:
    inputs: list[Value]
    ops: list[Op]
    outputs: list[Value]

    def walk(self) -> Iterator[Op]:
        """Every op in order, with those inside branches and loops."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()

    def defined(self) -> list[Value]:
        """The block's inputs and its own ops' results."""
        return [*self.inputs, *(value for op in self.ops for value in op.outputs)]


@dataclass(eq=False)
class Function:
    name: str
    opset: str
    description: Description
    body: Block
    ops: list[Op]  # With those of nested blocks.
    weights: list[Literal]  # The literals that are stored in a weight file.
    undefined: list[str]  # Names that are used where no value has them.
    parts: Sequence[Function] = ()  # If it is those of several packages, one after another.

    @property
    def has_code(self) -> bool:
        """False if the function has no block for the opset that it names, or an empty one."""
        return bool(self.ops or self.body.outputs)


class Program:
    """Get one from `SavedPackage.program`. The ops are read at the first use of `functions`, and then kept."""

    def __init__(self, spec: Model_pb2.Model, parts: Sequence[Program] = ()) -> None:
        self.spec, self._parts = spec, parts
        self.code = stages_of(spec)[0]  # The model with the ML program. In a detector it is the first of a pipeline.
        listed = {description.name: description for description in spec.description.functions}
        # A package that lists no functions has one, "main", and the model's own description is that function's.
        self.is_multifunction = bool(listed)
        self.descriptions: dict[str, Description] = listed or {"main": spec.description}
        self.default_function: str = spec.description.defaultFunctionName or next(iter(self.descriptions))

    def describe(self, function: str | None = None) -> tuple[str, Description]:
        """The name and the description of a function. `None` stands for the default function."""
        name = function or self.default_function
        if name not in self.descriptions:
            known = ", ".join(self.descriptions)
            raise InvalidError(f"the package has no function '{name}': its functions are {known}")
        return name, self.descriptions[name]

    @cached_property
    def functions(self) -> dict[str, Function]:
        """The code of each function, in the order of their names."""
        if self._parts:
            return {name: self._joined(name) for name in sorted(self.descriptions)}
        described = self.descriptions if self.is_multifunction else {}
        functions = {
            name: _Reader().function(name, message, described.get(name, self.code.description))
            for name, message in sorted(self.code.mlProgram.functions.items())
        }
        if KEY not in self.spec.description.metadata.userDefined:
            _keep_foreign_names([op for function in functions.values() for op in function.ops])
        return functions

    def _joined(self, name: str) -> Function:
        """For reading, not for running: a value that passes between parts is another object in each."""
        parts = [part.functions[name] for part in self._parts if name in part.functions]
        description = self.descriptions[name]
        taken, given = {f.name for f in (*description.input, *description.state)}, {f.name for f in description.output}
        inputs = {value.name: value for part in parts for value in part.body.inputs if value.name in taken}
        outputs = [value for part in parts for value in part.body.outputs if value.name in given]
        body = Block(list(inputs.values()), [op for part in parts for op in part.body.ops], outputs)
        return Function(name, parts[0].opset if parts else "", description, body, list(body.walk()), [], [], parts)

    def ops(self) -> Iterator[Op]:
        """Every op of every function."""
        for function in self.functions.values():
            yield from function.ops


def _keep_foreign_names(ops: list[Op]) -> None:
    """For a program without mil-lower's metadata: unless most names end in `__<number>`, the ending is not ours."""
    numbered = [bool(_OP_NUMBER.search(op.name)) for op in ops if not op.is_constant]
    if 2 * sum(numbered) < len(numbered):
        for op in ops:
            op._is_numbered = False


class _Reader:
    """Reads one function. Each access to a protobuf field makes a Python object, so it touches as few as it can."""

    def __init__(self) -> None:
        self._scope: dict[str, Value] = {}
        self._types: dict[bytes, Type] = {}
        self._weights: list[Literal] = []
        self._undefined: list[str] = []

    def function(self, name: str, message: MIL_pb2.Function, description: Description) -> Function:
        body = self._block(message.block_specializations.get(message.opset, MIL_pb2.Block()), message.inputs)
        return Function(name, message.opset, description, body, list(body.walk()), self._weights, self._undefined)

    def _block(self, message: MIL_pb2.Block, named_inputs: Iterable[MIL_pb2.NamedValueType]) -> Block:
        scope = self._scope
        shadowed: dict[str, Value | None] = {}  # What each name that the block defines meant outside it.

        def define(values: list[Value]) -> None:
            for value in values:
                shadowed.setdefault(value.name, scope.get(value.name))
                scope[value.name] = value

        inputs = [Value(named.name, self._type(named.type)) for named in named_inputs]
        define(inputs)
        ops = []
        for operation in message.operations:
            ops.append(op := self._op(operation))
            define(op.outputs)
        outputs = [self._look_up(name) for name in message.outputs]
        for name, outer in shadowed.items():
            if outer is None:
                del scope[name]
            else:
                scope[name] = outer
        return Block(inputs, ops, outputs)

    def _op(self, message: MIL_pb2.Operation) -> Op:
        op_type = message.type
        # Slicing a repeated field is quicker than iterating over it, which ends in an IndexError.
        named_outputs = message.outputs[:]
        if op_type == "const":
            stored = message.attributes.get("val")
            literal = None if stored is None else self._literal(stored)
            inputs = {} if literal is None else {"val": [Value("", literal.type, True, literal)]}
            outputs = [Value(named.name, self._type(named.type), True, literal) for named in named_outputs]
            return Op(op_type, inputs, outputs, [], True, message)

        arguments = message.inputs
        inputs = {name: [self._operand(bound) for bound in arguments[name].arguments[:]] for name in arguments}
        expands_weight = op_type.startswith("constexpr_")
        if expands_weight:  # Before iOS18, these ops store their arguments as attributes.
            inputs |= {name: [self._inline(stored)] for name, stored in message.attributes.items() if name != "name"}
        blocks = [self._block(block, block.inputs) for block in message.blocks[:]]
        is_constant = not blocks and all(value.is_constant for values in inputs.values() for value in values)
        outputs = [Value(named.name, self._type(named.type), is_constant) for named in named_outputs]
        return Op(op_type, inputs, outputs, blocks, expands_weight, message)

    def _operand(self, bound: MIL_pb2.Argument.Binding) -> Value:
        name = bound.name
        return self._look_up(name) if name or not bound.HasField("value") else self._inline(bound.value)

    def _look_up(self, name: str) -> Value:
        if (value := self._scope.get(name)) is None:
            self._undefined.append(name)
            return Value(name, Type(), is_constant=True)
        return value

    def _inline(self, message: MIL_pb2.Value) -> Value:
        literal = self._literal(message)
        return Value("", literal.type, True, literal)

    def _literal(self, message: MIL_pb2.Value) -> Literal:
        literal = Literal(self._type(message.type), None, None, message)
        if message.HasField("blobFileValue"):
            literal.blob = Blob(message.blobFileValue.fileName, message.blobFileValue.offset)
            self._weights.append(literal)
        elif literal.type.dtype is None and message.immediateValue.HasField("list"):
            literal.items = [self._literal(item) for item in message.immediateValue.list.values]
        return literal

    def _type(self, message: MIL_pb2.ValueType) -> Type:
        # A program has few distinct types, and serializing one is much quicker than walking it.
        key = message.SerializeToString()
        if (found := self._types.get(key)) is None:
            found = self._types[key] = _read_type(message)
        return found


def _read_type(message: MIL_pb2.ValueType) -> Type:
    is_state = message.HasField("stateType")
    if is_state:
        message = message.stateType.wrappedType
    if not message.HasField("tensorType"):
        return Type(is_state=is_state)
    tensor = message.tensorType
    shape = tuple(dim.constant.size if dim.HasField("constant") else None for dim in tensor.dimensions)
    has_fixed_rank = tensor.rank >= 0 and not any(dim.unknown.variadic for dim in tensor.dimensions)
    return Type(_DTYPES.get(tensor.dataType, f"number {tensor.dataType}"), shape, is_state, has_fixed_rank)
