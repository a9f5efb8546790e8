"""The predictions to compare: the user's inputs, or seeded ones that the model accepts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mil_lower.conversion.options import Options
from mil_lower.conversion.sources import Source
from mil_lower.graph import dims
from mil_lower.graph.core import Value, nested
from mil_lower.graph.dims import Symbol
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.feeds import check_feeds
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Array
from mil_lower.inputs import read_inputs
from mil_lower.package.manifest import Port, Signature
from mil_lower.verification.reference import Reference
from mil_lower.verification.subject import Step

_STEPS = 3  # Of a model with state.
_LONGEST_DIM, _MOST_GROWTH = 512, 2048  # Seeded inputs stay quick to run.
_STYLES = ("signed", "positive", "ones", "zeros")  # Tried in turn, until the reference gives finite results.


def given_steps(inputs: Any, source: Source, options: Options, signatures: Mapping[str, Signature]) -> list[Step]:
    """`inputs` is what `read_inputs` takes, or a list of mappings: several samples, which share any state."""
    several = isinstance(inputs, list | tuple) and bool(inputs) and all(isinstance(one, Mapping) for one in inputs)
    samples = list(inputs) if several else [inputs]
    if decoder := source.facts.get("decoder"):
        return [step for sample in samples for step in _decoding(_prompt(read_inputs(sample), decoder), decoder)]
    function, graph = next(iter(source.functions.items()))
    steps = []
    for number, sample in enumerate(samples, 1):
        arrays, state = _read(sample, graph, options, signatures[function])
        _check_indices(graph, arrays)
        steps.append(Step(f"sample {number}", function, arrays, bool(graph.states) and number > 1, state))
    if graph.states and not several:
        steps = [replace(steps[0], label="step 1")]
        steps += [Step(f"step {number}", function, steps[0].inputs, True) for number in range(2, _STEPS + 1)]
    return steps


def _read(sample: Any, graph: Graph, options: Options, signature: Signature) -> tuple[Any, dict[str, Array]]:
    """Samples of the source model may also hold the inputs that the conversion fixed, or made state."""
    files = sample if isinstance(sample, list | tuple) else [sample]
    if not isinstance(sample, Mapping) and all(str(file).endswith(".npz") and "=" not in str(file) for file in files):
        sample = read_inputs(sample)
    if not isinstance(sample, Mapping):
        return read_inputs(sample, signature), {}
    for name, fixed in options.fix.items():
        if name in sample and not _is_same(sample[name], fixed):
            raise InvalidError(f"input '{name}' is given as {sample[name]}, but the conversion fixed it at {fixed}")
    held = {name: value.type for name, value in graph.states.items() if name in sample}
    rest = {name: item for name, item in sample.items() if name not in options.fix and name not in held}
    return read_inputs(rest, signature), check_feeds(held, {name: sample[name] for name in held})


def _is_same(given: Any, fixed: Any) -> bool:
    try:
        return bool(np.allclose(given, fixed, rtol=1e-6, atol=0))
    except (ValueError, TypeError):
        return False


def _check_indices(graph: Graph, arrays: Mapping[str, Array]) -> None:
    for name, count in index_limits(graph).items():
        if (outside := arrays[name][(arrays[name] >= count) | (arrays[name].astype(float) < -count)]).size:
            raise InvalidError(f"input '{name}' holds {outside[0]}, but indexes a table: expected 0..{count - 1}")


def index_limits(graph: Graph, sizes: Mapping[Symbol, int] | None = None) -> dict[str, int]:
    """For each input that picks elements, how many there are to pick from.

    With `sizes` the limits are for making inputs, and also cover inputs of which only a part may be indices.
    """
    names = {value: name for name, value in graph.inputs.items() if value.dtype.kind in "iu"}
    passing = {"reshape", "transpose", "cast", "broadcast_to"}
    passing |= set() if sizes is None else {"strided_slice", "concatenate"}
    limits: dict[str, int] = {}
    for node in graph.nodes if sizes is None else nested(graph.nodes):
        if node.op.indices != 1:
            continue
        table, picks = node.operands[:2]
        axes = [table.shape[node.attrs["axis"]]] if "axis" in node.attrs else list(table.shape[: picks.shape[-1]])
        bounds = [dims.bounds(dims.substitute(size, sizes or {})) for size in axes]
        count = max(high for _, high in bounds) if sizes is None else min(low for low, _ in bounds)
        while picks.node is not None and picks.node.op.name in passing:
            picks = picks.node.operands[0]
        if picks in names:
            limits[names[picks]] = min(count, limits.get(names[picks], count))
    return limits


def _prompt(arrays: Mapping[str, Array], decoder: Mapping[str, Any]) -> Array:
    ids = arrays.get("input_ids", np.empty(0))
    if set(arrays) != {"input_ids"} or ids.dtype.kind not in "iu" or ids.ndim == 0 or ids.size != ids.shape[-1]:
        given = ", ".join(f"{name}: {array.dtype}{list(array.shape)}" for name, array in arrays.items())
        raise InvalidError(f"a language model's sample is one prompt, input_ids: int[1, tokens], not ({given})")
    if not 0 < ids.size <= decoder["context"]:
        raise InvalidError(f"input_ids has {ids.size} tokens, expected 1..{decoder['context']}")
    if (outside := ids[(ids < 0) | (ids >= decoder["vocab_size"])]).size:
        raise InvalidError(f"input_ids holds {outside[0]}, expected 0..{decoder['vocab_size'] - 1}")
    return ids.ravel()


def _decoding(ids: Array, decoder: Mapping[str, Any]) -> Iterator[Step]:
    """Prefills all but the last few tokens, as generation does, and decodes those."""
    chunk, prefilled = decoder["chunk"], max(len(ids) - _STEPS, 1)
    starts = [("prefill", at, np.resize(ids[at:], chunk)) for at in range(0, prefilled, chunk)]
    for function, at, part in starts + [("decode", at, ids[at : at + 1]) for at in range(prefilled, len(ids))]:
        inputs = {"input_ids": part[None].astype(np.int32), "position": np.array([at], np.int32)}
        yield Step(f"{function} at {at}", function, inputs, continues=at > 0)


def seeded_steps(
    source: Source, signatures: Mapping[str, Signature], reference: Reference
) -> tuple[list[Step], list[str]]:
    """With a note for each size that had to be left out."""
    if decoder := source.facts.get("decoder"):
        count = min(decoder["chunk"] + _STEPS, decoder["context"])
        return list(_decoding(np.random.default_rng(0).integers(decoder["vocab_size"], size=count), decoder)), []
    function, graph = next(iter(source.functions.items()))
    symbols = dims.symbols(tuple(value.shape for value in graph.inputs.values()))
    usual, largest = _sizes(symbols), {symbol: symbol.high for symbol in symbols}
    steps: list[Step] = []
    notes = []
    for sizes in usual + [largest] * (largest not in usual):
        if steps and sizes not in usual:
            break
        try:
            steps += _accepted(function, graph, signatures[function], sizes, reference)
        except InvalidError as error:
            notes.append(f"No seeded inputs were found{' for ' * bool(sizes)}{_label(sizes)}: {error}.")
    if not steps:
        raise InvalidError(f"{notes[-1]} Pass --inputs")
    return steps, notes


def _sizes(symbols: Sequence[Symbol]) -> list[dict[Symbol, int]]:
    """The least, a middle and a large size of each dim. The middle ones are odd, and differ from dim to dim."""
    top = {symbol: min(symbol.high, max(4 * symbol.low, _LONGEST_DIM)) for symbol in symbols if not symbol.choices}
    while math.prod(size / max(symbol.low, 1) for symbol, size in top.items()) > _MOST_GROWTH:
        longest = max(top, key=lambda symbol: top[symbol] / max(symbol.low, 1))
        top[longest] = max(top[longest] // 2, longest.low)
    levels: list[dict[Symbol, int]] = [{}, {}, {}]
    for number, symbol in enumerate(symbols):
        if symbol.choices:
            listed = sorted(symbol.choices)
            picks = listed[0], listed[len(listed) // 2], listed[-1]
        else:
            middle = (math.isqrt(max(symbol.low, 1) * top[symbol]) | 1) + 2 * number
            picks = symbol.low, min(middle, top[symbol]), top[symbol]
        for level, size in zip(levels, picks, strict=True):
            level[symbol] = size
    return [level for number, level in enumerate(levels) if level not in levels[:number]]


def _label(sizes: Mapping[Symbol, int]) -> str:
    return ", ".join(f"{symbol}={size}" for symbol, size in sizes.items())


def _accepted(
    function: str, graph: Graph, signature: Signature, sizes: Mapping[Symbol, int], reference: Reference
) -> list[Step]:
    limits, runnable = index_limits(graph, sizes), []
    shapes = {name: dims.substitute(value.shape, sizes) for name, value in graph.inputs.items()}
    length = min((shape[-1] for shape in shapes.values() if len(shape) > 1), default=1)
    for style in _STYLES:
        rng, steps = np.random.default_rng(0), []
        for number in range(_STEPS if graph.states else 1):
            inputs = {
                port.name: _seeded(port, graph.inputs[port.name], shapes[port.name], limits, length, style, rng)
                for port in signature.inputs
            }
            label = ", ".join(filter(None, [_label(sizes), f"step {number + 1}" * bool(graph.states)]))
            steps.append(Step(label or "seeded", function, inputs, continues=number > 0))
        try:
            if all(np.isfinite(array).all() for found in reference.run(steps) for array in found.values()):
                return steps
            runnable.append(steps)
        except InvalidError:
            if style == _STYLES[-1] and not runnable:
                raise
    return runnable[0]


def _seeded(
    port: Port,
    value: Value,
    shape: tuple[int, ...],
    limits: Mapping[str, int],
    length: int,
    style: str,
    rng: np.random.Generator,
) -> Array:
    name, kind = port.name.lower(), value.dtype.kind
    array: Any
    if port.image:
        planes = port.image.levels(np.zeros(shape, value.dtype)).shape
        return port.image.tensor(np.asarray(rng.integers(256, size=planes)), port.dtype)
    if "mask" in name and shape and port.name not in limits:
        array = np.broadcast_to(np.arange(shape[-1]) < shape[-1] - shape[-1] // 4, shape)  # Padding at the end.
    elif kind == "b":
        array = rng.random(shape) < 0.5
    elif kind in "fc":
        signed = rng.standard_normal((2, *shape)) if style == "signed" else rng.uniform(0.05, 0.95, (2, *shape))
        array = signed[0] + 1j * signed[1] if kind == "c" else signed[0]
    elif style in ("ones", "zeros") and port.name not in limits:
        array = np.full(shape, style == "ones")
    elif port.name in limits:
        array = rng.integers(max(min(limits[port.name], np.iinfo(value.dtype).max), 1), size=shape)
    elif "len" in name and len(shape) <= 1 and style == "signed":
        array = np.full(shape, length)
    else:
        array = rng.integers(256, size=shape) if value.dtype == np.uint8 else rng.integers(1, 10, size=shape)
    return np.array(array).astype(value.dtype)
