"""The values of flags, as people type them."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

import click

_SYNONYMS = {"float16": "fp16", "float32": "fp32"}


def plain_word(word: str) -> str:
    """The form in which a flag's name and its choices are compared, so that FP16 and cpu-only are understood."""
    return _SYNONYMS.get(word.lower(), word.lower().replace("_", "-"))


class WholeNumber(click.types.IntParamType):
    """An integer, perhaps with commas between its thousands."""

    name = "integer"

    def __init__(self, within: Any = click.INT) -> None:
        self._within = within

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        from mil_lower.graph.numerals import without_commas

        return self._within.convert(without_commas(str(value)), param, ctx)


class Corners(click.types.StringParamType):
    """A box in a picture's pixels."""

    name = "left,top,right,bottom"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        with suppress(ValueError):
            left, top, right, bottom = map(float, str(value).strip("[]()").split(","))
            if left < right and top < bottom:
                return [left, top, right, bottom]
        self.fail(f"'{value}' is not the left, top, right and bottom of a box, such as 20,10,200,300", param, ctx)


class Tap(click.types.StringParamType):
    """A place in a picture's pixels, and its label."""

    name = "x,y[,0]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        with suppress(ValueError):
            x, y, *label = map(float, str(value).strip("[]()").split(","))
            if label in ([], [0], [1]):
                return [x, y, int(*label or [1])]
        self.fail(f"'{value}' is not a point such as 220,150, or 220,150,0 for one off the object", param, ctx)


def parse_numbers(text: str) -> Any:
    """A number or a truth value, or nested lists of them, as JSON or Python writes them, or bare: 1,2,3."""
    from mil_lower.graph.errors import InvalidError
    from mil_lower.graph.numerals import without_thousands

    try:
        plain = without_thousands(text, "the value").replace("(", "[").replace(")", "]")
        plain = re.sub(r"[^\s,\[\]]+", lambda word: json.dumps(_number(word[0])), plain)
        plain = f"[{plain}]" if "," in plain and not plain.startswith("[") else plain
        return json.loads(re.sub(r",\s*]", "]", plain))
    except InvalidError as error:
        raise click.BadParameter(str(error)) from None
    except (ValueError, ArithmeticError, RecursionError):
        raise click.BadParameter(f"'{text}' is not a number, true, false, or a list such as [0.667, 1, 0.8]") from None


def _number(word: str) -> bool | int | float:
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    top, slash, bottom = word.replace("−", "-").partition("/")
    if slash:
        return float(top) / float(bottom)
    return int(top) if re.fullmatch(r"[-+]?[0-9_]+", top) else float(top)


def warn_of_thousands(name: str, sizes: str) -> None:
    """8,192 is a list of two sizes, but may have been meant as one. In 64,128 the power of two shows the meaning."""
    if (found := re.fullmatch(r"([1-9][0-9]?),([1-9][0-9]{2})", sizes)) and int(found[2]).bit_count() > 1:
        click.echo(
            f"Note: --dim {name}={sizes} lists the two sizes {found[1]} and {found[2]}. "
            f"For one size, write {found[1]}{found[2]}.",
            err=True,
        )
