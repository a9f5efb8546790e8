"""Checking that a formula of sizes from a file is only arithmetic, before anything evaluates it."""

from __future__ import annotations

import ast
import re

from mil_lower.converters.torch_import.private import SIZE_FUNCTIONS

_SYMBOL = re.compile(r"(s|u|zf|zuf)\d+")
_SYMPY = "Symbol Integer Float Rational Add Mul Pow Abs floor ceiling Max Min And Or Not Piecewise ExprCondPair"
_RELATIONS = "Eq Ne Lt Le Gt Ge Equality Unequality StrictLessThan LessThan StrictGreaterThan GreaterThan"
_PYTHON = "min max abs round math.floor math.ceil math.trunc torch.sym_float torch.sym_max torch.sym_min"
_FUNCTIONS = frozenset([*f"{_SYMPY} {_RELATIONS} {_PYTHON}".split(), *SIZE_FUNCTIONS])
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")


def is_formula(text: str) -> bool:
    try:
        return _is_arithmetic(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError):
        return False


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int | float)
    if isinstance(node, ast.Name):
        return bool(_SYMBOL.fullmatch(node.id)) or node.id in ("true", "false", "oo")
    if isinstance(node, ast.Call):
        name, arguments = ast.unparse(node.func), node.args
        # SymPy evaluates a string that it is given as an argument, except as a symbol's name or a float's digits.
        if name in ("Symbol", "Float") and arguments and isinstance(arguments[0], ast.Constant):
            if not (_SYMBOL if name == "Symbol" else _NUMBER).fullmatch(str(arguments[0].value)):
                return False
            arguments = arguments[1:]
        return name in _FUNCTIONS and all(map(_is_arithmetic, [*arguments, *(k.value for k in node.keywords)]))
    parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
    return isinstance(node, ast.BinOp | ast.UnaryOp | ast.BoolOp | ast.Compare | ast.IfExp) and all(
        map(_is_arithmetic, parts)
    )
