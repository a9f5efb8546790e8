"""The flags of `convert` for what an app sees of the package."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from mil_lower.cli.common import pairs
from mil_lower.cli.values import WholeNumber

R = TypeVar("R")
_METADATA = ("author", "license", "version", "description")
_NUMBERS, _WORDS = ("mean", "std", "scale", "share", "fill"), ("fit", "filter")  # An image's settings.


def app_flags(function: Callable[..., R]) -> Callable[..., R]:
    """Adds the flags. The command gets them as the arguments of `mil_lower.convert`."""

    @click.option(
        "--image",
        multiple=True,
        metavar="NAME[=ORDER]",
        help="Make an input or output an RGB, BGR or GRAY image, or an output a GRAY_FLOAT16 one. "
        "The model's tensor is (pixel * scale - mean) / std.",
    )
    @click.option("--mean", multiple=True, metavar="[NAME=]A,B,C", help="For each channel of an image. By default 0.")
    @click.option("--std", multiple=True, metavar="[NAME=]A,B,C", help="For each channel of an image. By default 1.")
    @click.option("--scale", multiple=True, metavar="[NAME=]S", help="For an image's pixels. By default 1/255.")
    @click.option(
        "--fit",
        multiple=True,
        metavar="[NAME=]FIT",
        help="How a photo is framed for an image: crop, stretch, pad, keep or unscaled.",
    )
    @click.option(
        "--filter", multiple=True, metavar="[NAME=]F", help="What scales it: nearest, bilinear, bicubic, lanczos..."
    )
    @click.option("--share", multiple=True, metavar="[NAME=]S", help="The part of each side to keep, such as 224/256.")
    @click.option("--fill", multiple=True, metavar="[NAME=]R,G,B", help="The colour to pad with. By default 0.")
    @click.option("--labels", multiple=True, metavar="FILE", help="Make a classifier. FILE has a class on each line.")
    @click.option("--classifier", metavar="OUTPUT", help="The output with the scores, if the labels fit several.")
    @click.option(
        "--detector",
        metavar="LAYOUT",
        help="Make an object detector for Vision, with --labels: yolo, detr, or boxes=OUTPUT,scores=OUTPUT.",
    )
    @click.option("--io", type=click.Choice(["fp16", "fp32"]), help="With fp16, float inputs and outputs are Float16.")
    @click.option(
        "--sample-rate", type=WholeNumber(), metavar="HZ", help="Of the model's audio. Files are resampled to it."
    )
    @click.option("--author", metavar="TEXT", help="For the package's metadata, as are the next three.")
    @click.option("--license", "--licence", "license", metavar="TEXT")
    @click.option("--model-version", "version", metavar="TEXT")
    @click.option("--description", metavar="TEXT")
    @functools.wraps(function)
    def gathered(image: Sequence[str], **arguments: Any) -> R:
        images = _images(image, {key: arguments.pop(key) for key in (*_NUMBERS, *_WORDS)})
        metadata = {key: text for key in _METADATA if (text := arguments.pop(key)) is not None}
        return function(images=images, metadata=metadata, **arguments)

    return gathered


def _images(given: Sequence[str], settings: dict[str, Sequence[str]]) -> dict[str, dict[str, Any]]:
    context = click.get_current_context()
    flags = {parameter.name: parameter for parameter in context.command.params}
    orders = pairs(context, flags["image"], [text if "=" in text else f"{text}=" for text in given])
    images: dict[str, dict[str, Any]] = {name: {"order": order} if order else {} for name, order in orders.items()}
    for key, texts in settings.items():
        if texts and not images:
            raise click.UsageError(f"--{key} is for an image: pass --image NAME too")
        shared = [f"{name}={text}" for text in texts if "=" not in text for name in images]
        named = [text for text in texts if "=" in text]
        for name, text in (pairs(context, flags[key], shared) | pairs(context, flags[key], named)).items():
            if name not in images:
                raise click.UsageError(f"--{key} names '{name}', but the images are {', '.join(map(repr, images))}")
            images[name][key] = text if key in _WORDS else _numbers(text, flags[key])
    return images


def _numbers(text: str, flag: click.Parameter) -> list[float]:
    try:
        parts = [part.partition("/") for part in text.strip("[]() ").replace(",", " ").split()]
        return [float(top) / float(bottom if slash else 1) for top, slash, bottom in parts]
    except (ValueError, ZeroDivisionError):
        raise click.BadParameter(f"'{text}' is not numbers such as 0.485,0.456,0.406 or 1/255", param=flag) from None
