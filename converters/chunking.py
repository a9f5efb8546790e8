"""`stream={"t": 160}`: reading a model of whole clips as a stream, whichever front end it belongs to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np

from mil_lower.converters.reference import GraphReference, Reference, Step, Watch
from mil_lower.converters.source import Request, Source
from mil_lower.graph import dims
from mil_lower.graph.errors import InvalidError, UnknownNameError, UnsupportedError
from mil_lower.graph.evaluation import Evaluator, compute_without_fp16
from mil_lower.graph.function import Graph
from mil_lower.graph.numerals import without_thousands
from mil_lower.graph.streaming.driver import stream
from mil_lower.graph.streaming.schedule import Stream
from mil_lower.graph.types import Array
from mil_lower.workflow.data import Memory
from mil_lower.workflow.streams import call_inputs, stretch

_LARGEST_CHUNK = 2**20
# A model is read for clips from some length to 16 times that. The shortest have 16 chunks, and at least so many steps.
_SHORTEST_CLIPS, _SPAN = (64, 4096), 16


def parse_stream(given: object) -> dict[str, int]:
    """{"t": 160} or {"t": "160"}."""
    if not isinstance(given, Mapping):
        raise InvalidError(f"stream must map the dim that is time to a chunk's size, as in {{'t': 160}}, not {given!r}")
    found = {}
    for name, size in given.items():
        text = without_thousands(size.strip(), f"the chunk of '{name}'") if isinstance(size, str) else ""
        size = int(text) if text.isdecimal() else size
        if isinstance(size, bool) or not isinstance(size, Integral) or not 1 <= int(size) <= _LARGEST_CHUNK:
            raise InvalidError(f"the chunk of '{name}' is {size!r}: expected a size from 1 to {_LARGEST_CHUNK:,}")
        found[name] = int(size)
    return found


def read_stream(read: Callable[[Request], Source], request: Request) -> Source:
    if len(request.stream) > 1:
        raise InvalidError(f"only one dim can be time, but --stream names {' and '.join(map(repr, request.stream))}")
    ((dim, chunk),) = request.stream.items()
    source = _read_clips(read, request, dim, chunk)
    if len(source.functions) > 1:
        raise UnsupportedError("--stream is for a model of one function")
    ((function, clips),) = source.functions.items()
    graph, schedule = stream(clips, dim, chunk)
    memories = {name: Memory(list(map(int, value.shape))) for name, value in graph.states.items()}
    workflow = replace(source.workflow, stages=[*source.workflow.calls], memories=memories, stream=schedule)
    unrepaired = source.open_unrepaired_reference
    return replace(
        source,
        functions={function: graph},
        clips=clips,
        workflow=workflow,
        samples=(),
        open_reference=lambda: ClipReference(source.open_reference(), clips, graph, schedule),
        open_unrepaired_reference=unrepaired and (lambda: ClipReference(unrepaired(), clips, graph, schedule)),
    )


def _read_clips(read: Callable[[Request], Source], request: Request, dim: str, chunk: int) -> Source:
    """A front end needs a range for the dim. The user's, or one that suits the chunk, or else the model's own."""
    bindings, lows = request.bindings, [max(_SPAN, dims.ceil_div(steps, chunk)) * chunk for steps in _SHORTEST_CLIPS]
    if dim in bindings.dims and ".." not in str(bindings.dims[dim]):
        raise InvalidError(f"with --stream, dim '{dim}' is the length of a clip: leave out its --dim, or give a range")
    ranges = [] if dim in bindings.dims else [{dim: f"{low}..{_SPAN * low}"} for low in dict.fromkeys(lows)]
    errors = []
    for extra in (*ranges, {}):
        try:
            return read(replace(request, bindings=replace(bindings, dims={**bindings.dims, **extra})))
        except UnknownNameError as error:
            if (error.kind, error.name) == ("dim", dim):
                error.args = (f"{error}. Name the axis that is time in an input's shape, as in --shape x=1,1,{dim}",)
            raise
        except InvalidError as error:
            errors.append(error)
    if ranges and "--dim" not in str(errors[0]):
        errors[0].args = (
            f"{errors[0]}. It was read for clips of {ranges[0][dim]} steps: --dim {dim}=A..B gives others",
        )
    raise errors[0]


def steps_of_clip(schedule: Stream, label: str, function: str, arrays: Mapping[str, Array], clip: int) -> list[Step]:
    """The calls for a whole clip, with those that flush its end."""
    ends = enumerate(schedule.after_end(number, clip) for number in range(schedule.calls(clip)))
    return [Step(label, function, call_inputs(schedule, arrays, n, end), n > 0, after_end=end) for n, end in ends]


def clip_of_steps(schedule: Stream, steps: Sequence[Step], least: int = 0) -> dict[str, Array]:
    """The whole clip that these calls are given. If they do not reach its end, it has at least `least` steps."""
    inputs = {name: array for name, array in steps[-1].inputs.items() if name != schedule.padding}
    given = len(steps) * schedule.chunk
    clip = given - steps[-1].after_end if steps[-1].after_end else max(given, least)
    for name, series in schedule.inputs.items():
        joined = np.concatenate([step.inputs[name] for step in steps], series.axis)
        inputs[name] = stretch(joined, series.axis, 0, schedule.length(series, clip))
    return inputs


def evaluator_of(source: Source) -> Reference:
    """The graph evaluator as a reference, which for a stream runs whole clips."""
    reference, schedule = GraphReference(source.functions), source.workflow.stream
    if source.clips is None or schedule is None:
        return reference
    return ClipReference(reference, source.clips, next(iter(source.functions.values())), schedule)


class ClipReference:
    """Runs the source once on the whole clip, and hands its outputs out call by call."""

    def __init__(self, inner: Reference, clips: Graph, graph: Graph, schedule: Stream) -> None:
        self._inner, self._clips, self._graph, self._schedule = inner, clips, graph, schedule
        self.name, self.notes, self.independent = f"{inner.name} on whole clips", inner.notes, inner.independent
        (time,) = dims.symbols(tuple(value.shape for value in clips.inputs.values()))
        self._least = time.low

    def run(
        self, steps: Sequence[Step], names: Collection[str] = (), watch: Watch | None = None
    ) -> Iterator[dict[str, Array]]:
        """The source has no chunks inside, so `watch` sees those of the streamed graph."""
        inside = GraphReference({steps[0].function: self._graph}).run(steps, names, watch) if watch else iter(())
        starts = [number for number, step in enumerate(steps) if not (number and step.continues)]
        for start, end in zip(starts, [*starts[1:], len(steps)], strict=True):
            clip = clip_of_steps(self._schedule, steps[start:end], self._least)
            whole = self._whole(Step(steps[start].label, steps[start].function, clip))
            for number in range(end - start):
                next(inside, None)
                yield {
                    name: stretch(whole[name], one.axis, number * one.steps - one.delay, one.steps)
                    for name, one in self._schedule.outputs.items()
                }

    def _whole(self, step: Step) -> Mapping[str, Array]:
        """`GraphReference` would refuse a clip outside the range that the graph was read for."""
        if not isinstance(self._inner, GraphReference):
            return next(iter(self._inner.run([step])))
        given = {self._clips.inputs[name]: array for name, array in step.inputs.items()}
        found = Evaluator(given, compute_without_fp16).run(self._clips.results)
        return {
            name: x.astype(value.dtype) for (name, value), x in zip(self._clips.outputs.items(), found, strict=True)
        }
