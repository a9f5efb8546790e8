"""Random tensors. A back end keeps the distribution, but draws its own sequence, even from a seed."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from mil_lower.graph.composite import composite
from mil_lower.graph.core import Value
from mil_lower.graph.dims import Dim, Shape
from mil_lower.graph.op import primitive
from mil_lower.graph.ops.elementwise import cast, log, maximum
from mil_lower.graph.ops.reductions import argmax
from mil_lower.graph.ops.shapes import as_shape, expand_dims
from mil_lower.graph.timing import STEPWISE
from mil_lower.graph.traits import OPAQUE, Traits
from mil_lower.graph.types import FLOAT32, Type


def _type(*, shape: Shape, seed: int | None) -> Type:
    return Type(FLOAT32, shape)


def _seed(seed: int | None) -> int | None:
    return None if seed is None else seed % 2**31


@primitive(
    _type,
    lambda *, shape, seed: np.random.default_rng(seed).random(shape, np.float32),
    pure=False,
    traits=Traits(streams=STEPWISE),
)
def random_uniform(shape: Iterable[Dim] | Dim, seed: int | None = None) -> Value:
    """fp32 numbers from [0, 1)."""
    return random_uniform.bind(shape=as_shape(shape), seed=_seed(seed))


@primitive(
    _type,
    lambda *, shape, seed: np.random.default_rng(seed).standard_normal(shape, np.float32),
    pure=False,
    traits=Traits(streams=STEPWISE),
)
def random_normal(shape: Iterable[Dim] | Dim, seed: int | None = None) -> Value:
    """fp32 numbers with mean 0 and standard deviation 1."""
    return random_normal.bind(shape=as_shape(shape), seed=_seed(seed))


# These two take uniform noise as an operand. Rounded to fp16, it would reach 1 once in 4,000 draws.
@composite(elementwise=True, needs_fp32=True, traits=OPAQUE)
def draw_flags(chance: Value, noise: Value) -> Value:
    return (noise < cast(chance, FLOAT32)) | (chance >= 1)


@composite(needs_fp32=True, traits=OPAQUE)
def draw_classes(logits: Value, noise: Value) -> Value:
    # The largest of the logits plus Gumbel noise is a draw from their softmax.
    return argmax(expand_dims(cast(logits, FLOAT32), -2) - log(maximum(-log(maximum(noise, 1e-30)), 1e-30)), -1)


def bernoulli(chance: Value, seed: int | None = None) -> Value:
    """Bools, each true with its own probability."""
    return draw_flags(chance, random_uniform(chance.shape, seed))


def categorical(logits: Value, count: Dim, seed: int | None = None) -> Value:
    """`count` draws, as int32, from the softmax of each row of `logits`."""
    return draw_classes(logits, random_uniform((*logits.shape[:-1], count, logits.shape[-1]), seed))
