"""Tables of import rules, by PyTorch op.

A rule takes the op's arguments as its schema lists them, with defaults filled in and without those that only say where
a tensor is stored. A tensor arrives as a Value, a SymInt as a dim, and a dtype as NumPy's. A rule may also take
`result`, the dtype of its first result, the FX `node`, or `built`, which has the results of the earlier nodes.

A rule returns `NotImplemented` to leave a use of the op to PyTorch's decomposition, and None for a result that it does
not compute. The driver casts each result to the dtype that PyTorch gives it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from mil_lower.converters.signatures import Rule

F = TypeVar("F", bound=Callable[..., Any])


class ImportRules:
    """The rules of one op family, or the union of the tables in `parts`."""

    def __init__(self, *parts: ImportRules) -> None:
        self.ops: dict[str, Rule] = {}
        for part in parts:
            for name, rule in part.ops.items():
                self._add(name, rule)

    def imports(self, *names: str, namespace: str = "aten") -> Callable[[F], F]:
        """Decorate the rule for one overload of an op, as in "max.dim", or for all the others, as in "max"."""

        def register(function: F) -> F:
            for name in names:
                self._add(f"{namespace}.{name}", Rule(function))
            return function

        return register

    def find(self, name: str) -> Rule | None:
        """The rule for an overload, such as "aten.max.dim"."""
        return self.ops.get(name) or self.ops.get(name.rpartition(".")[0])

    def _add(self, name: str, rule: Rule) -> None:
        assert name not in self.ops, f"{name} has two rules"
        self.ops[name] = rule


CUSTOM = ImportRules()  # What `register_importer` was given. These rules come first.
