"""Values, nodes and regions. They never change once built; a graph is whatever its outputs reach."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

from mil_lower.graph import dims
from mil_lower.graph.dims import Dim, Shape
from mil_lower.graph.errors import Error
from mil_lower.graph.operators import Operators
from mil_lower.graph.types import Array, DType, Type
from mil_lower.graph.weights import Weight

if TYPE_CHECKING:
    from mil_lower.graph.op import AnyOp
    from mil_lower.graph.traits import Role

# Everything is numbered as it is made, so sorting by serial gives an order in which nodes can run.
next_serial = itertools.count().__next__


class Origin(NamedTuple):
    """The node of the source model that a node came from."""

    op_type: str
    name: str
    line: str = ""  # The file and line of the source code behind it, if the model was traced from code.

    def __str__(self) -> str:
        return f"{self.op_type} '{self.name}'" + (f" ({self.line})" if self.line else "")


_origin: ContextVar[Origin | None] = ContextVar("origin", default=None)


class located:
    """Nodes built inside this block come from `origin`, and errors raised inside it say so."""

    def __init__(self, origin: Origin | None) -> None:
        self.origin = origin

    def __enter__(self) -> None:
        self.token = _origin.set(self.origin or _origin.get())

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        _origin.reset(self.token)
        if isinstance(error, Error) and self.origin and not error.located:
            error.args, error.located = (f"{self.origin}: {error}",), True


class Value(Operators):
    """A tensor: the result of a node, a constant (it has `data`), or a parameter (it has neither)."""

    __slots__ = ("data", "name", "node", "serial", "type")

    def __init__(
        self, type: Type, node: Node | None = None, data: Array | Weight | None = None, name: str | None = None
    ) -> None:
        self.type, self.node, self.data = type, node, data
        self.name = name  # What the source model calls this tensor.
        self.serial = next_serial()

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.type.shape)

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    @property
    def is_known(self) -> bool:
        """Whether it follows from constants alone."""
        return self.data is not None if self.node is None else self.node.is_known

    def made_by(self, op: AnyOp) -> Node | None:
        """This value's node, if it is a use of `op`."""
        return self.node if self.node is not None and self.node.op is op else None

    def __repr__(self) -> str:
        return f"<Value {self.name + ': ' if self.name else ''}{self.type}>"


class Node:
    """One use of an op. Attributes are hashable: numbers, strings, dtypes, dims, regions and tuples of them."""

    __slots__ = ("attrs", "is_known", "needs", "op", "operands", "origin", "outputs", "regions", "serial", "symbols")

    def __init__(self, op: AnyOp, operands: Sequence[Value], attrs: dict[str, Any], types: Sequence[Type]) -> None:
        self.op, self.operands, self.attrs = op, tuple(operands), attrs
        self.origin = _origin.get()
        self.symbols = dims.symbols(tuple(attrs.values())) if attrs else []
        self.regions = [attr for attr in attrs.values() if isinstance(attr, Region)] if attrs else []
        self.needs = self.operands  # With what its dims are computed from, and what its regions read.
        if self.symbols or self.regions:
            self.needs += tuple(symbol.source for symbol in self.symbols if symbol.source is not None)
            self.needs += tuple(value for region in self.regions for value in region.captures)
        self.is_known: bool = all(value.is_known for value in self.needs) and all(
            node.op.pure and all(symbol.source is not None for symbol in node.symbols) for node in nested([self])
        )
        self.serial = next_serial()
        self.outputs: tuple[Value, ...] = tuple(Value(type, self) for type in types)

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    def has(self, role: Role) -> bool:
        """Whether the op has that role, or any of several that are joined with `|`."""
        return bool(self.op.traits.role._value_ & role._value_)  # Far quicker than the enum's own `&`.

    def with_operands(self, *operands: Value, **attrs: Any) -> tuple[Value, ...]:
        """The same op on other operands, with some attributes changed."""
        return self.op.apply(*operands, **self.attrs | attrs)


class Region:
    """The body of a branch or loop: what `body` builds when called on fresh parameters. It may read outer values."""

    def __init__(self, body: Callable[..., Sequence[Value]], types: Iterable[Type] = ()) -> None:
        self.start = next_serial()
        self.parameters = tuple(Value(type) for type in types)
        self.results = tuple(body(*self.parameters))
        self.nodes = walk(self.results, since=self.start)
        read = itertools.chain(self.results, *(node.needs for node in self.nodes))
        self.captures = tuple(dict.fromkeys(v for v in read if v.serial < self.start and not v.is_constant))


def walk(values: Iterable[Value], since: int = 0) -> list[Node]:
    """The nodes that `values` depend on, in an order in which they can run. Regions are not entered."""
    found: dict[int, Node] = {}
    stack = list(values)
    while stack:
        node = stack.pop().node
        if node is not None and node.serial >= since and node.serial not in found:
            found[node.serial] = node
            stack.extend(node.needs)
    return [found[serial] for serial in sorted(found)]


def nested(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, and those of their regions at any depth."""
    for node in nodes:
        for region in node.regions:
            yield from nested(region.nodes)
        yield node
