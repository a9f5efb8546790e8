"""What an op is: a name, a builder, a type rule and a NumPy meaning. Small constants fold as nodes are built."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar

import numpy as np

from mil_lower.graph import dims, intervals
from mil_lower.graph.core import Node, Region, Value
from mil_lower.graph.errors import Error, InvalidError
from mil_lower.graph.rows import Rows
from mil_lower.graph.traits import UNDECLARED, Role, Traits
from mil_lower.graph.types import FLOAT16, FLOAT32, INT64, Array, DType, Type
from mil_lower.graph.weights import SMALL

P = ParamSpec("P")
R = TypeVar("R")
AnyOp: TypeAlias = "Op[..., Any]"

OPS: dict[str, AnyOp] = {}
_LONGEST_SHAPE = 16  # Elements, in a tensor that may be a shape or its pads.


@dataclass(eq=False, repr=False)
class Op(Generic[P, R]):
    """Calling an op runs `build`, which tidies a user's arguments and ends in `bind` or `apply`.

    `infer` and `meaning` take the operands (as types, or as arrays) and then the attributes as keywords.
    """

    name: str
    build: Callable[P, R]
    infer: Callable[..., Type | Sequence[Type]]
    meaning: Callable[..., Any]
    body: Callable[..., Any] | None = None  # A composite's formula.
    on_dims: Callable[..., Any] | None = None  # `meaning` on object arrays of dims. It returns None if it cannot tell.
    on_rows: Callable[..., Any] | None = None  # `meaning` where one operand is `Rows`. None if it needs that whole.
    traits: Traits = UNDECLARED
    elementwise: bool = False  # Operands broadcast, and each result element depends on those at its position.
    moves: bool = False  # Every result element is a copy of an operand's element.
    indices: int | None = None  # The position of an operand that picks elements and is not itself data.
    needs_fp32: bool = False  # Its formula holds only with fp32's range or precision.
    foldable: bool = True  # False keeps it as a node even on constants.
    pure: bool = True  # False if two uses on the same operands may differ.

    def __post_init__(self) -> None:
        assert self.name not in OPS, f"op {self.name} is defined twice"
        OPS[self.name] = self
        self.__doc__, self.__wrapped__ = self.build.__doc__, self.build

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.build(*args, **kwargs)

    def bind(self, *operands: Value, **attrs: Any) -> Value:
        (result,) = self.apply(*operands, **attrs)
        return result

    def apply(self, *operands: Value, **attrs: Any) -> tuple[Value, ...]:
        types = self.types(operands, attrs)
        return self.fold(operands, attrs, types) or Node(self, operands, attrs, types).outputs

    def types(self, operands: Sequence[Value], attrs: dict[str, Any]) -> Sequence[Type]:
        try:
            found = self.infer(*[value.type for value in operands], **attrs)
        except Error as error:
            if not error.located:
                error.args = (f"{self.name}({', '.join(str(value.type) for value in operands)}): {error}",)
            raise
        return [found] if isinstance(found, Type) else found

    def compute(self, arrays: Sequence[Array], attrs: dict[str, Any], dtypes: Sequence[DType]) -> list[Array]:
        """The results on arrays. Half floats are computed in fp32 and rounded once."""
        if Rows in map(type, arrays):
            if (result := self.by_rows(arrays, attrs, dtypes[0])) is not None:
                return [result]
            arrays = list(map(np.asarray, arrays))
        if not self.moves:
            arrays = [array.astype(FLOAT32) if array.dtype == FLOAT16 else array for array in arrays]
        with np.errstate(all="ignore"):
            found = _checked(self.meaning, arrays, attrs)
            found = found if isinstance(found, tuple | list) else [found]
            return [np.asarray(array, dtype) for array, dtype in zip(found, dtypes, strict=True)]

    def by_rows(self, operands: Sequence[Any], attrs: dict[str, Any], dtype: DType) -> Any:
        """The result without holding an operand that is `Rows`, or None. What only expands a weight gives `Rows`."""
        if self.on_rows is None or dtype != FLOAT32 or list(map(type, operands)).count(Rows) > 1:
            return None
        with np.errstate(all="ignore"):
            return _checked(self.on_rows, operands, attrs)

    def fold(self, operands: Sequence[Value], attrs: dict[str, Any], types: Sequence[Type]) -> tuple[Value, ...]:
        """The results as constants or as sizes, if they are small and known now. Otherwise nothing."""
        arrays = []
        for value in operands:
            if (array := contents(value)) is None:
                return ()
            arrays.append(array)
        if not (self.foldable and self.pure) or not all(_is_small(type.shape) for type in types):
            return ()
        if dims.symbols(tuple(attrs.values())) or any(isinstance(attr, Region) for attr in attrs.values()):
            return ()
        if all(array.dtype != object for array in arrays):
            results = self.compute(arrays, attrs, [type.dtype for type in types])
            return tuple(Value(Type(array.dtype, array.shape), data=array) for array in results)
        rule = self.on_dims or (self.meaning if self.moves and self.body is None else None)
        if rule is None or (self.indices is not None and arrays[self.indices].dtype == object):
            return ()
        longest = max(_LONGEST_SHAPE, *(array.size for array in arrays if array.dtype == object))
        if self.elementwise and math.prod(types[0].shape) > longest:
            return ()  # Such as a position less a long range. As formulas, each element would cost ops of its own.
        found = _checked(rule, [a if i == self.indices else a.astype(object) for i, a in enumerate(arrays)], attrs)
        return () if found is None else (sizes(found, types[0].dtype),)


def _checked(function: Callable[..., Any], arrays: Sequence[Array], attrs: dict[str, Any]) -> Any:
    """Only arrays show an index that is out of range, or flexible dims that do not agree."""
    try:
        return function(*arrays, **attrs)
    except InvalidError:
        raise
    except (IndexError, ValueError) as error:
        raise InvalidError(str(error)) from None


def _is_small(shape: dims.Shape) -> bool:
    return dims.is_static(*shape) and math.prod(shape) <= SMALL


def primitive(
    infer: Callable[..., Type | Sequence[Type]], meaning: Callable[..., Any], **options: Any
) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Define an op from its builder. `options` are the optional fields of `Op`."""
    return lambda build: Op(build.__name__, build, infer, meaning, **options)


@primitive(
    lambda *, values, shape, dtype: Type(dtype, shape),
    lambda *, values, shape, dtype: np.array(values).reshape(shape),
    traits=Traits(Role.COUNTS, bounds=lambda node: intervals.hull(*map(dims.bounds, node.attrs["values"]))),
)
def sizes(values: Any, dtype: DType = INT64) -> Value:
    """A dim, or nested lists of dims, as an integer tensor. Arithmetic on it stays symbolic."""
    array = np.array(values, object)
    flat = tuple(int(size) if isinstance(size, bool | np.bool_) else dims.normalize(size) for size in array.flat)
    if dims.is_static(*flat):
        return Value(Type(dtype, array.shape), data=np.array(flat).astype(dtype).reshape(array.shape))
    return sizes.bind(values=flat, shape=array.shape, dtype=dtype)


def contents(value: Value) -> Array | None:
    """A small constant's numbers, or the dims that `sizes` holds as an object array."""
    if isinstance(value.data, np.ndarray):
        return value.data
    if node := value.made_by(sizes):
        return np.array(node.attrs["values"], object).reshape(value.shape)
    return None
