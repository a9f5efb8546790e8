#!/usr/bin/env python3
"""Write docs/operators.md from the table of import rules."""

from __future__ import annotations

import inspect
from pathlib import Path

import onnx

import mil_lower.converters.onnx_import.rules  # noqa: F401
from mil_lower.converters.onnx_import.model import NEWEST_OPSET, OLDEST_OPSET
from mil_lower.converters.onnx_import.registry import RULES, Rule

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
_CONSTANT = ("Const", "Ints", "Floats", "Number")
_HEAD = f"""# Operators

<!-- Written by scripts/write_operators_page.py. To change a limit, edit the docstring of the op's import rule. -->

mil-lower reads ONNX opsets {OLDEST_OPSET} to {NEWEST_OPSET}.
`mil-lower inspect MODEL` lists what a model uses that is not here. An attribute or mode that is not handled is refused
by name. For all ops, integers are computed as int32 and float64 as float32, and strings and complex128 are refused.
[Building graphs](graphs.md) defines the ops of the domain `mil_lower`, and shows how to import an op of your own.
"""


def _limit(rule: Rule) -> str:
    """The first paragraph of the rule's docstring, and the inputs that its annotations want constant."""
    text = " ".join((inspect.getdoc(rule.function) or "").split("\n\n")[0].split())
    inputs = [p for p in rule.signature.parameters.values() if p.kind is not p.KEYWORD_ONLY]
    constants = [f"`{p.name}`" for p in inputs if str(p.annotation).removesuffix(" | None") in _CONSTANT]
    return f"{', '.join(constants)} must be constant. {text}".strip() if constants and "constant" not in text else text


def _limits(rules: list[Rule]) -> str:
    newest, *older = sorted(rules, key=lambda rule: -rule.since)
    notes = [_limit(newest)]
    for later, rule in zip([newest, *older], older, strict=False):
        if _limit(rule) not in ("", _limit(later)):
            notes.append(f"Before opset {later.since}: {_limit(rule)}")
    return " ".join(notes).strip().replace("|", r"\|")


def page() -> str:
    parts = [_HEAD]
    for domain in sorted({domain for domain, _ in RULES}):
        rows = [
            f"| {op} | {_limits(rules)} |" for (home, op), rules in sorted(RULES.items()) if home == domain and rules
        ]
        parts.append("\n".join([f"## {domain or 'Standard ONNX'}", "", "| op | limits |", "|---|---|", *rows, ""]))
    others = [
        schema for schema in onnx.defs.get_all_schemas() if not schema.domain and not RULES.get(("", schema.name))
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
