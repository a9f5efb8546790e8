"""Inputs and outputs that are images. The program does the normalising, so that an app handles plain pixels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mil_lower.graph import dims, ops
from mil_lower.graph.core import Origin, Value, located
from mil_lower.graph.errors import InvalidError, UnknownNameError, UnsupportedError
from mil_lower.graph.feeds import describe
from mil_lower.graph.function import Graph
from mil_lower.graph.rewrite import Rewriter, copy_results
from mil_lower.graph.types import FLOAT32, Type
from mil_lower.legalize.empty import may_be_empty
from mil_lower.package.pixels import CHANNELS, LAYOUTS, Pixels
from mil_lower.workflow.picture import FILTERS, FITS, Picture

_COLOURS, _FRAMING = ("order", "mean", "std", "scale"), ("fit", "filter", "share", "fill", "anchor")
_SETTINGS = (*_COLOURS, *_FRAMING)
_LEAST_SHARE = 0.1
_FLOATS = "GRAY_FLOAT16"  # As a colour order.


def read_images(graph: Graph, images: Mapping[str, Any]) -> dict[str, Pixels]:
    """From `convert`'s argument: for each input or output, a colour order or a mapping with any of `_SETTINGS`."""
    if not isinstance(images, Mapping):
        raise InvalidError("images must map the names to their settings, as in {'x': {'order': 'RGB'}}")
    found, ends = {}, graph.inputs | {name: value for name, value in graph.outputs.items() if name not in graph.inputs}
    for name, settings in images.items():
        if name not in ends:
            raise UnknownNameError.of("input or output", name, f"it has {', '.join(map(repr, ends))}")
        with located(Origin("input" if name in graph.inputs else "output", name)):
            settings = settings if isinstance(settings, Mapping) else {"order": settings}
            if unknown := [key for key in settings if key not in _SETTINGS]:
                raise InvalidError(f"an image has no setting '{unknown[0]}': there are {', '.join(_SETTINGS)}")
            if name not in graph.inputs and (framing := [key for key in settings if key in _FRAMING]):
                raise InvalidError(f"'{framing[0]}' says how a picture is framed, so it is only for an input")
            found[name] = _pixels(ends[name].type, **{key: settings[key] for key in _COLOURS if key in settings})
            if found[name].floats and name in graph.inputs:
                raise UnsupportedError(f"only an output can be a {_FLOATS} image")
    return found


def read_framing(name: str, settings: Any, own: Picture) -> Picture:
    """The user's settings for an input, over the model's `own` framing. Another fit keeps only its filter."""
    given = {key: settings[key] for key in _FRAMING if isinstance(settings, Mapping) and settings.get(key) is not None}
    with located(Origin("input", name)):
        for key, choices in (("fit", FITS), ("filter", FILTERS), ("anchor", ("centre", "top-left"))):
            if key in given:
                given[key] = str(given[key]).lower().replace("center", "centre")
                if given[key] not in choices:
                    raise InvalidError(f"the {key} '{given[key]}' is not one of {', '.join(choices)}")
        fit = given.get("fit", own.fit)
        for key, fits in (("share", ("crop", "stretch")), ("fill", ("pad", "unscaled")), ("anchor", ("pad",))):
            if key in given and fit not in fits:
                raise InvalidError(f"'{key}' is for the fit {' or '.join(fits)}, but the fit is {fit}")
        if "share" in given:
            given["share"] = _numbers("share", given["share"], 2)
            if not all(_LEAST_SHARE <= share <= 1 for share in given["share"]):
                raise InvalidError(f"share is the part of each side that is kept, so it must be in {_LEAST_SHARE}..1")
        if "fill" in given:
            if not set(levels := _numbers("fill", given["fill"], 3)) <= set(range(256)):
                raise InvalidError("fill must be whole numbers in 0..255")
            given["fill"] = [int(level) for level in levels]
    return replace(own if fit == own.fit else Picture(filter=own.filter), **given)


def take_planes(graph: Graph, images: Mapping[str, Pixels]) -> Graph:
    """The graph with each image input as float32 [1, channels, height, width] in 0..255, which Core ML supplies."""
    copy, given = Graph(graph.name), {}
    copy.states = dict(graph.states)
    for name, value in graph.inputs.items():
        if name in images:
            sizes = dict(zip(images[name].layout, value.shape, strict=True))
            planes = copy.input(name, FLOAT32, [sizes.get(axis, 1) for axis in "NCHW"])
            with located(Origin("input", name)):
                given[value] = _tensor(planes, images[name], value.type)
        else:
            copy.inputs[name] = value
    return copy_results(graph, copy, Rewriter(given=given))


def give_planes(graph: Graph, images: Mapping[str, Pixels]) -> Graph:
    """The graph with each image output as float32 [1, channels, height, width], with whole pixels clipped to 0..255."""
    copy = graph.without_results()
    copy.updates = graph.updates
    for name, value in graph.outputs.items():
        with located(Origin("output", name)):
            copy.output(name, _planes(value, images[name]) if name in images else value)
    return copy


def _planes(tensor: Value, pixels: Pixels) -> Value:
    if may_be_empty(tensor.shape):
        raise UnsupportedError(f"it is {tensor.type}, which may be empty, and an image cannot be")
    gain, bias = pixels.gain_and_bias
    planes = ops.reshape(ops.cast(tensor, FLOAT32), (1,) * (4 - tensor.ndim) + tensor.shape)
    planes = ops.transpose(planes, np.argsort(pixels.permutation).tolist())
    planes = planes * (1 / gain).astype(FLOAT32) if (gain != 1).any() else planes
    planes = planes - (bias / gain).astype(FLOAT32) if bias.any() else planes
    return planes if pixels.floats else ops.clip(planes, 0, 255)


def _tensor(planes: Value, pixels: Pixels, type: Type) -> Value:
    gain, bias = (part.astype(FLOAT32) for part in pixels.gain_and_bias)
    planes = planes * gain if (gain != 1).any() else planes
    planes = planes + bias if bias.any() else planes
    return ops.cast(ops.reshape(ops.transpose(planes, pixels.permutation), type.shape), type.dtype)


def _pixels(type: Type, order: Any = None, mean: Any = None, std: Any = None, scale: Any = None) -> Pixels:
    orders = ["RGB", "GRAY"] if order is None else [str(order).upper().replace("GREY", "GRAY")]
    if orders == [_FLOATS]:
        return replace(
            _pixels(type, "GRAY", mean, std, 1 if scale is None and type.dtype.kind == "f" else scale), floats=True
        )
    if orders[0] not in CHANNELS:
        raise InvalidError(f"the colour order '{order}' is not one of {', '.join(CHANNELS)}, {_FLOATS}")
    order, layout = _layout(type, orders)
    if type.dtype.kind != "f":
        if type.dtype.kind not in "iu" or np.iinfo(type.dtype).max < 255:
            raise InvalidError(f"it is {type.dtype}, which cannot hold pixels")
        if any(setting is not None for setting in (mean, std, scale)):
            raise InvalidError(f"it is {type.dtype}, so it holds the pixels as they are: leave out mean, std and scale")
        scale = 1
    count = CHANNELS[order]
    means, stds = (
        _numbers("mean", 0 if mean is None else mean, count),
        _numbers("std", 1 if std is None else std, count),
    )
    (factor,) = _numbers("scale", 1 / 255 if scale is None else scale, 1)
    if min(*stds, factor) <= 0:
        raise InvalidError("std and scale must be above 0")
    if scale is None and max(*means, *stds) > 2:
        raise InvalidError(
            "its mean or std seems to be for pixels in 0..255, but pixels are scaled to 0..1 first: "
            "pass --scale 1 if so, and --scale 1/255 if not"
        )
    return Pixels(order, layout, factor, means, stds)


def _layout(type: Type, orders: list[str]) -> tuple[str, str]:
    """Channels first, unless only channels last fits."""
    for order in orders:
        for layout in (layout for layout in LAYOUTS if len(layout) == len(type.shape)):
            sizes = dict(zip(layout, type.shape, strict=True))
            if sizes.get("C", 1) == CHANNELS[order] and dims.may_equal(batch := sizes.get("N", 1), 1):
                if batch != 1:
                    raise UnsupportedError(f"Core ML takes one image at a time: pass --dim {batch}=1")
                return order, layout
    channels = " or ".join(str(CHANNELS[order]) for order in orders)
    raise InvalidError(
        f"it is {describe(type)}, but an image is [1, C, height, width] or [1, height, width, C], with C = {channels}"
    )


def _numbers(what: str, given: Any, count: int) -> list[float]:
    try:
        values = np.broadcast_to(np.asarray(given, float).ravel(), count)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if not np.isfinite(values).all():
        raise InvalidError(f"{what} is {given!r}: expected one number{f' or {count}' * (count > 1)}")
    return [float(value) for value in values]
