"""Probes for a stream: whole clips, each cut into the calls of one run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from mil_lower.comparison.judging import Demand
from mil_lower.converters.chunking import clip_of_steps, steps_of_clip
from mil_lower.converters.reference import Step
from mil_lower.converters.source import Source
from mil_lower.graph import dims
from mil_lower.graph.core import Node, nested
from mil_lower.graph.timing import Way
from mil_lower.graph.types import Array
from mil_lower.package.manifest import Signature
from mil_lower.samples.audio import channels_of
from mil_lower.samples.generating import Generator, Style
from mil_lower.samples.guessing import Kind, input_kinds
from mil_lower.samples.probes import BUDGET, MOST_HELD, Draft, Probe, Prober
from mil_lower.samples.sizes import load_of
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.streams import between, clip_length

_FEWEST_CALLS, _MOST_CALLS, _STRETCHES = 12, 512, 8
_PER_CALL, _PER_NODE, _NODES_PER_STEP = 2e7, 5e5, 12  # What Python adds, in multiply-accumulates; of a recurrent layer.
_QUIETER, _LOUDER, _HELD_OUT = 1 / 32, 4, 0.6


class StreamProber(Prober):
    def __init__(self, source: Source, signatures: Mapping[str, Signature]) -> None:
        assert source.workflow.stream is not None and source.clips is not None
        self._stream, self._clips = stream, clips = source.workflow.stream, source.clips
        ((self._function, graph),) = source.functions.items()
        (self._time,) = dims.symbols(tuple(value.shape for value in clips.inputs.values()))
        signature = signatures[self._function]
        signature = replace(signature, inputs=[port for port in signature.inputs if port.name != stream.padding])
        signals = [name for name in stream.inputs if clips.inputs[name].dtype.kind in "fc"]
        kinds = input_kinds(clips, signature)
        for name in (name for name in signals if kinds[name] is not Kind.MASK):
            channels = channels_of(clips.inputs[name].type, stream.inputs[name].axis)
            is_heard = name in source.workflow.media(Audio) or channels in (1, 2)
            kinds[name] = Kind.AUDIO if is_heard else Kind.FEATURES
        self._generator = Generator(clips, signature, kinds, source.tokenizer, source.workflow)
        self._name = "speech" if Kind.AUDIO in kinds.values() else "noise"
        self._work = load_of(graph, {}).work + _PER_CALL + _PER_NODE * sum(map(_nodes_in, nested(graph.nodes)))
        # A clip of this many calls has a start, a middle and an end in each output.
        self._short = max(_FEWEST_CALLS, *(2 * (one.delay // one.steps + 2) for one in stream.outputs.values()))
        super().__init__(source, signals)

    @cached_property
    def most_calls(self) -> int:
        """As many as the budget allows, if the source can hold a whole clip of them."""
        count = int(min(BUDGET / self._work, _MOST_CALLS))
        while count and load_of(self._clips, {self._time: count * self._stream.chunk}).largest > MOST_HELD:
            count //= 2
        return max(count, 3 * self._short)

    def sample(self, label: str, arrays: Mapping[str, Array]) -> tuple[list[Step], list[str]]:
        """The calls for a clip of the user's, and a note if it had to be cut."""
        stream = self._stream
        clip = clip_length(stream, {name: arrays[name].shape[one.axis] for name, one in stream.inputs.items()})
        most = self.most_calls * stream.chunk
        cut = {name: between(arrays[name], x.axis, 0, stream.length(x, most)) for name, x in stream.inputs.items()}
        notes = [f"Of {label}, the first {most:,} of {clip:,} steps were used."] if clip > most else []
        return steps_of_clip(stream, label, self._function, {**arrays, **cut}, min(clip, most)), notes

    def positive(self, sizes: object) -> list[Probe]:
        draft = self._styled("positive values", Style("positive", "any", 1, padding=0), Demand.FULL)
        return self._taken([draft._replace(work=0)] if self._signals else [])

    def _generated(self, more: int) -> Iterator[Draft]:
        name, style, chunk = self._name, Style(padding=0), self._stream.chunk
        yield self._styled(name, style, Demand.FULL)._replace(work=0)
        if chunk > 1:  # A clip may end at any place in a chunk.
            yield self._styled(f"{name}, ending within a chunk", style, Demand.FULL, rest=chunk // 3 | 1)._replace(
                work=0
            )
        if self._source.workflow.memories:
            yield self._long_run("a long run", self._inputs(style, self.most_calls * chunk))
        yield self._styled("zeros", Style("zeros", "zeros", 0, padding=0), Demand.ROUGH)
        first = self._inputs(style, self._short * chunk)
        yield from self._scaled(name, first, Demand.NONE if name == "speech" else Demand.ROUGH)
        if name == "speech":
            yield self._styled("noise", Style("noise", padding=0), Demand.ROUGH)
        yield from self._excerpts(_HELD_OUT, 1, more)

    def _variations(self, given: Sequence[Probe]) -> Iterator[Draft]:
        loudest = max(given, key=lambda probe: probe.magnitude or 0)
        arrays, stream = clip_of_steps(self._stream, loudest.steps), self._stream

        def repeated(calls: int) -> dict[str, Array]:
            places = {name: np.arange(calls * one.steps) for name, one in stream.inputs.items()}
            return arrays | {k: arrays[k].take(at, stream.inputs[k].axis, mode="wrap") for k, at in places.items()}

        if self._source.workflow.memories and 2 * len(loudest.steps) < self.most_calls:
            yield self._long_run(f"{loudest.label}, a long run", repeated(self.most_calls))
        yield from self._scaled(loudest.label, repeated(self._short), Demand.ROUGH)

    def _excerpt(self, style: Style, seed: int) -> Draft:
        return self._styled(self._name, style, Demand.FULL, seed=seed)

    def _inputs(self, style: Style, clip: int, seed: int = 0) -> dict[str, Array]:
        return self._generator.inputs(style, {self._time: clip}, np.random.default_rng(seed))

    def _styled(self, label: str, style: Style, demand: Demand, rest: int = 0, seed: int = 0) -> Draft:
        return self._draft(label, self._inputs(style, self._short * self._stream.chunk + rest, seed), demand)

    def _scaled(self, label: str, arrays: Mapping[str, Array], loud: Demand) -> Iterator[Draft]:
        for how, gain, demand in (("louder", _LOUDER, loud), ("quieter", _QUIETER, Demand.ROUGH)):
            scaled = {name: np.asarray(arrays[name] * gain, arrays[name].dtype) for name in self._signals}
            yield from [self._draft(f"{label}, {how}", {**arrays, **scaled}, demand)] if scaled else []

    def _draft(self, label: str, arrays: Mapping[str, Array], demand: Demand) -> Draft:
        steps, _ = self.sample(label, arrays)
        return Draft(label, steps, demand, len(steps) * self._work)

    def _long_run(self, label: str, arrays: Mapping[str, Array]) -> Draft:
        """Each stretch is judged by itself, so that a drift shows."""
        steps, stretch = self.sample(label, arrays)[0], max(self.most_calls // _STRETCHES, self._short)
        steps = steps[: self.most_calls - self.most_calls % stretch]
        labelled = (replace(step, label=f"{label}, step {number:,}") for number, step in enumerate(steps, 1))
        return Draft(label, labelled, Demand.FULL, stretch=stretch)

    def _probe(self, draft: Draft, held: Sequence[Step] | None = None) -> Probe:
        """A clip is judged as a whole, since one chunk of it may be silent."""
        probe = super()._probe(draft, held)
        return probe if draft.stretch > 1 else replace(probe, stretch=len(probe.steps))


def _nodes_in(node: Node) -> int:
    """About how many nodes it runs."""
    streams = node.op.traits.streams
    is_recurrent = streams and node.operands and node.operands[0].ndim == 3 and streams(node, 0, 0) is Way.RECURS
    return _NODES_PER_STEP * int(node.operands[0].shape[0]) if is_recurrent else 1
