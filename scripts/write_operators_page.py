#!/usr/bin/env python3
"""Write docs/operators.md from the table of import rules."""

from __future__ import annotations

import inspect
import itertools
from pathlib import Path

import onnx

from mil_lower.converters.onnx_import.model import NEWEST_OPSET, OLDEST_OPSET
from mil_lower.converters.onnx_import.rules.table import RULES
from mil_lower.converters.signatures import Rule

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
_HEAD = f"""# Operators

<!-- Written by scripts/write_operators_page.py. To change a limit, edit the docstring of the op's import rule. -->

mil-lower reads ONNX opsets {OLDEST_OPSET} to {NEWEST_OPSET}.
`mil-lower inspect MODEL` lists what a model uses that is not here. An attribute or mode that is not handled is refused
by name. The [limits on types](convert.md#types-that-core-ml-lacks) hold for all ops.
[Graphs](graphs.md#graph-files) defines the domain `mil_lower`, and shows how to import an op of your own.
"""


def _limit(rule: Rule) -> str:
    """The first paragraph of the rule's docstring, and the inputs that its annotations want constant."""
    text = " ".join((inspect.getdoc(rule.function) or "").split("\n\n")[0].split())
    constants = [f"`{p.name}`" for p in rule.parameters if p.positional and p.needs_constant]
    return f"{', '.join(constants)} must be constant. {text}".strip() if constants and "constant" not in text else text


def _limits(versions: dict[int, Rule]) -> str:
    limits = {since: _limit(versions[since]) for since in sorted(versions, reverse=True)}
    notes = [limits[max(limits)]]
    for later, earlier in itertools.pairwise(limits):
        if limits[earlier] not in ("", limits[later]):
            notes.append(f"Before opset {later}: {limits[earlier]}")
    return " ".join(notes).strip().replace("|", r"\|")


def page() -> str:
    parts = [_HEAD]
    for domain in sorted({domain for domain, _ in RULES.ops}):
        by_limits: dict[str, list[str]] = {}
        for (home, op), rules in sorted(RULES.ops.items()):
            if home == domain:
                by_limits.setdefault(_limits(rules), []).append(op)
        parts.append(f"## {domain or 'Standard ONNX'}\n\nWithout limits: {', '.join(by_limits.pop(''))}.\n")
        rows = [f"| {', '.join(ops)} | {limits} |" for limits, ops in by_limits.items()]
        parts.append("\n".join(["| op | limits |", "|---|---|", *rows, ""]))
    others = [
        schema for schema in onnx.defs.get_all_schemas() if not schema.domain and ("", schema.name) not in RULES.ops
    ]
    for title, text, has_body in (
        ("By their function bodies", "These are expanded as the ONNX standard defines them", True),
        ("Not supported", "These are refused", False),
    ):
        names = sorted(s.name for s in others if (s.has_function or s.has_context_dependent_function) == has_body)
        parts += [f"## {title}\n\n{text}: {', '.join(names)}.\n"] * bool(names)
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
