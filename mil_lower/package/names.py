"""Names that Core ML accepts (rule A7)."""

from __future__ import annotations

import re

_RESERVED = {"any", "bool", "program", "func", "tensor", "list", "dict", "tuple", "true", "false", "string", "state"}
_RESERVED |= {"bf16", "fp16", "fp32", "fp64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}


def identifier(name: str) -> str:
    """The nearest legal name. It never ends in `__<number>`, which is kept for the names of ops."""
    legal = re.sub(r"[^A-Za-z0-9_]+", "_", name.lstrip("/"))
    legal = legal if re.match(r"[A-Za-z_]", legal) else f"var_{legal}"
    return f"{legal}_" if legal in _RESERVED or re.search(r"__[0-9]+$", legal) else legal


class Namer:
    """Hands out legal names, each only once."""

    def __init__(self) -> None:
        self.taken: set[str] = set()

    def claim(self, name: str) -> str:
        found, count = identifier(name), 1
        while found in self.taken:
            count += 1
            found = identifier(f"{identifier(name).rstrip('_')}_{count}")
        self.taken.add(found)
        return found
