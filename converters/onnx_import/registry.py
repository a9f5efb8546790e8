"""Tables of import rules, by ONNX op and opset.

`converters/signatures.py` says how a node's inputs and attributes reach a rule. An input that was an attribute in
older opsets is one parameter, which either can fill. A rule may also take `n_outputs`, `opset`, or the onnx-ir `node`.
The rules of DFT and STFT also take `exact_zeros`, which `phases.py` decides, and that of Squeeze `verifying`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from mil_lower.converters.signatures import Rule

F = TypeVar("F", bound=Callable[..., Any])


class ImportRules:
    """The rules of one op family, or the union of the tables in `parts`."""

    def __init__(self, *parts: ImportRules) -> None:
        self.ops: dict[tuple[str, str], dict[int, Rule]] = {}  # By (domain, op type), then by the rule's first opset.
        for part in parts:
            for (domain, op_type), versions in part.ops.items():
                for since, rule in versions.items():
                    self._add(domain, op_type, since, rule)

    def imports(self, *op_types: str, since: int = 1, domain: str = "") -> Callable[[F], F]:
        """Decorate the rule for these ops. It holds from opset `since` until a later rule takes over."""

        def register(function: F) -> F:
            for op_type in op_types:
                self._add(domain, op_type, since, Rule(function))
            return function

        return register

    def replace(self, domain: str, op_type: str, since: int, rule: Rule) -> None:
        """Make `rule` the op's only rule from opset `since` on."""
        older = {first: kept for first, kept in self.ops.get((domain, op_type), {}).items() if first < since}
        self.ops[domain, op_type] = older | {since: rule}

    def find(self, domain: str, op_type: str, opset: int) -> Rule | None:
        versions = self.ops.get((domain, op_type), {})
        started = [since for since in versions if since <= opset]
        return versions[max(started)] if started else None

    def build(self, op_type: str, opset: int, *inputs: Any, **attrs: Any) -> Any:
        """The first output of a standard op of this table. It is for rules of ops that are defined by other ops."""
        rule = self.find("", op_type, opset)
        assert rule is not None, f"{op_type}-{opset} is not in this table"
        found = rule(inputs, attrs, {"n_outputs": 1, "opset": opset})
        return found[0] if isinstance(found, tuple) else found

    def _add(self, domain: str, op_type: str, since: int, rule: Rule) -> None:
        versions = self.ops.setdefault((domain, op_type), {})
        assert since not in versions, f"{op_type}-{since} has two rules"
        versions[since] = rule
