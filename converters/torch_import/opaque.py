"""A value that can be computed with but never looked at, to find out whether a result depends on an attribute."""

from __future__ import annotations

from typing import Any, NoReturn


class Opaque:
    """Whatever is computed from it is opaque too. A decision on it, or a write of it into a tensor, raises."""

    def _spread(self, *args: Any, **kwargs: Any) -> Opaque:
        return self

    def _refuse(self, *args: Any) -> NoReturn:
        raise LookupError("the value is needed")

    def __getattr__(self, name: str) -> Opaque:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Opaque:
        name = getattr(function, "__name__", "")
        writes = name.startswith(("__i", "__setitem")) or (name.endswith("_") and not name.endswith("__"))
        if writes or (kwargs or {}).get("out") is not None:
            raise LookupError("the value is written into a tensor")
        return cls()


_OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"]
_OTHERS = ["neg", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne", "call", "getitem", "setitem"]
for _name in (*_OPERATORS, *(f"r{name}" for name in _OPERATORS), *_OTHERS):
    setattr(Opaque, f"__{_name}__", Opaque._spread)
for _name in ("bool", "index", "float", "len", "iter", "hash"):
    setattr(Opaque, f"__{_name}__", Opaque._refuse)
