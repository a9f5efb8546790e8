"""Probes for a model that is called on tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from mil_lower.comparison.judging import Demand
from mil_lower.converters.reference import Step
from mil_lower.converters.source import Source
from mil_lower.graph import ops
from mil_lower.graph.core import Node, nested
from mil_lower.graph.types import FLOAT16, Array
from mil_lower.package.manifest import Signature
from mil_lower.samples.generating import Generator, Style
from mil_lower.samples.guessing import Kind, input_kinds
from mil_lower.samples.probes import BUDGET, MOST_HELD, STATE_STEPS, Draft, Probe, Prober
from mil_lower.samples.sizes import Sizes, corner_sizes, highest_sizes, usual_sizes

_QUIETER, _LOUDER = 1 / 32, 4
_LOUD_PEAKS = (32767, 255)  # Of int16 audio and of pixels, which are often fed without scaling.
_SIGNALS = (Kind.PICTURE, Kind.AUDIO, Kind.FEATURES)
_FEWEST_CALLS, _MOST_CALLS, _STRETCHES, _DIFFERENT_CALLS = 32, 2048, 16, 256  # In a long run.
_PER_CALL, _PER_NODE = 2e7, 5e5  # What Python adds to a small call, in multiply-accumulates.
_HELD_OUT = 0.6  # From this share on, the photo, the speech and the text are not calibrated on.


class TensorProber(Prober):
    def __init__(self, source: Source, signatures: Mapping[str, Signature], function: str | None = None) -> None:
        self.function = function or next(iter(source.functions))
        self._graph = source.functions[self.function]
        signature = signatures[self.function]
        self._kinds = input_kinds(self._graph, signature)
        self._generator = Generator(self._graph, signature, self._kinds, source.tokenizer, source.workflow)
        signals = [
            port.name
            for port in signature.inputs
            if self._kinds[port.name] in _SIGNALS and np.dtype(port.dtype).kind in "fc" and not port.image
        ]
        takes_pictures = source.traced and any(port.image for port in signature.inputs)
        self._samples = () if takes_pictures else source.samples  # No picture need give those tensors.
        super().__init__(source, signals)

    def positive(self, sizes: Iterable[Mapping[str, int]]) -> list[Probe]:
        wanted = [
            {s: found[s.name] for s in self._usual} for found in sizes if all(s.name in found for s in self._usual)
        ]
        drafts = (
            self._styled("positive values", Style("positive", "any", 1, padding=0), Demand.FULL, n) for n in wanted
        )
        return self._taken(draft._replace(work=0) for draft in drafts if self._signals)

    def louder_probes(self) -> Iterator[Probe]:
        """Other noise, ever louder."""
        for seed, gain in enumerate((1, 4, 16, 64)):
            noise = self._styled("other noise", Style("noise", "any"), Demand.FULL, seed=seed + 1)
            if noise.work <= BUDGET / 4:
                yield self._probe(self._scaled(self._probe(noise), gain, f"other noise, times {gain}", Demand.ROUGH))

    @cached_property
    def _usual(self) -> Sizes:
        return usual_sizes(self._graph, self._kinds)

    @cached_property
    def _highest(self) -> list[Sizes]:
        return highest_sizes(self._graph, self._usual, BUDGET / 2) if self._usual else []

    def _recordings(self) -> list[str]:
        kinds = self._kinds.values()
        has_text = Kind.TOKENS in kinds and self._source.tokenizer is not None
        used = {"a photo": Kind.PICTURE in kinds, "speech": Kind.AUDIO in kinds, "text": has_text}
        return [name for name, is_used in used.items() if is_used]

    def _ordinary_name(self) -> str:
        return " and ".join(self._recordings()) or (
            "frequent tokens" if Kind.TOKENS in self._kinds.values() else "noise"
        )

    def _generated(self, more: int) -> Iterator[Draft]:
        kinds, name = set(self._kinds.values()), self._ordinary_name()
        # What a model makes of noise counts only if nothing else does.
        unreal = Demand.ROUGH if self._recordings() else Demand.FULL
        for number, sample in enumerate(self._samples, 1):
            yield Draft(label := f"example {number}", [Step(label, self.function, sample)], Demand.FULL)
        first = self._probe(self._styled(name, Style(), Demand.FULL))
        yield Draft(first.label, first.steps, Demand.FULL)
        for sizes in self._highest:
            yield self._styled(name, Style(), Demand.FULL, sizes)._replace(work=0)
        if lowest := {symbol: symbol.low for symbol in self._usual}:
            # A token or two, or a few pixels, is not what such a model is for.
            is_tiny = kinds & {Kind.TOKENS, Kind.PICTURE, Kind.AUDIO} and any(
                8 * s.low < n for s, n in self._usual.items()
            )
            yield self._styled(name, Style(), Demand.ROUGH if is_tiny else Demand.FULL, lowest)._replace(work=0)
        if self._graph.updates:
            # Noise of both signs would cancel in a running sum.
            style = Style("real" if self._recordings() else "positive")
            yield self._long_run("a long run", self._usual, self._stream(style))
        least = int(any(map(_divides_by_an_integer, nested(self._graph.nodes))))
        yield self._styled("zeros", Style("zeros", "zeros", least, padding=0), Demand.ROUGH)
        if Kind.PICTURE in kinds:
            yield self._styled(f"{name}, mirrored", Style(mirrors=True), Demand.FULL)
        # The photo and the speech are at full scale already.
        loud = self._louder(first, Demand.NONE if self._recordings() else Demand.ROUGH)
        yield from (draft for draft in loud if draft.demand is not Demand.NONE)
        if Kind.TOKENS in kinds:
            yield self._styled("special tokens", Style("noise", "special", padding=0.75), Demand.ROUGH)
        positive = Demand.FULL if Kind.PICTURE in kinds else unreal
        label = "any tokens" if kinds.isdisjoint(_SIGNALS) and Kind.TOKENS in kinds else "positive values"
        yield self._styled(label, Style("positive", "any", 1, padding=0), positive)
        if self._signals:
            yield self._scaled(first, _QUIETER, f"{first.label}, quieter", Demand.ROUGH)
        if not kinds.isdisjoint(_SIGNALS):
            yield self._styled("noise", Style("noise"), unreal)
            yield self._styled("sparse values", Style("sparse"), Demand.ROUGH)
        for sizes in corner_sizes(self._graph, self._usual):
            yield self._styled(name, Style(), Demand.ROUGH, sizes)
        yield from self._with_larger_settings(first)
        for sizes in self._highest if self._signals and not self._recordings() else ():
            if (long := self._styled(name, Style(), Demand.FULL, sizes)).work <= BUDGET:
                yield from self._louder(self._probe(long), Demand.ROUGH)[:1]
        if not kinds.isdisjoint((Kind.MASK, Kind.FLAGS)):
            yield self._styled("a hidden row", Style(hides_a_row=True), Demand.FINITE)
        yield from (draft for draft in reversed(loud) if draft.demand is Demand.NONE)
        yield from self._excerpts(_HELD_OUT, 1, more)

    def _variations(self, given: Sequence[Probe]) -> Iterator[Draft]:
        """Only the user knows the scale of the floats, so these keep the samples' own."""
        loudest = max(given, key=lambda probe: probe.magnitude or 0)
        yield from (draft._replace(work=0) for draft in self._with_larger_settings(loudest))
        if not self._signals:
            return
        loud, step = self._louder(loudest, Demand.ROUGH), loudest.steps[0]
        yield from (draft._replace(work=0) for draft in loud[:1])
        for sizes in self._highest if Kind.PICTURE not in self._kinds.values() else ():
            long = self._probe(self._repeated(loudest.label, step, sizes, Demand.FULL))
            yield Draft(long.label, long.steps, Demand.FULL)
            yield from self._louder(long, Demand.ROUGH)[:1]
        for sizes in corner_sizes(self._graph, self._usual):
            if (work := self._load(self.function, sizes).work) <= BUDGET:
                yield self._repeated(loudest.label, step, sizes, Demand.ROUGH)._replace(work=work)
        if self._graph.updates:
            yield self._long_run(f"{loudest.label}, a long run", self._sizes_of(step), self._wavering(loudest))
        yield self._scaled(loudest, _QUIETER, f"{loudest.label}, quieter", Demand.ROUGH)
        yield from loud[1:]

    def _with_larger_settings(self, probe: Probe) -> Iterator[Draft]:
        if names := [name for name, kind in self._kinds.items() if kind is Kind.SETTINGS]:
            yield self._scaled(probe, _LOUDER, f"{probe.label}, larger settings", Demand.ROUGH, names)

    def _repeated(self, label: str, step: Step, sizes: Sizes, demand: Demand) -> Draft:
        """The sample repeated or cut to other sizes. Positions, masks and lengths are made anew."""
        found = self._generator.inputs(Style(), sizes, np.random.default_rng(0))
        for name, array in step.inputs.items():
            if name in self._signals or (self._kinds[name] is not Kind.LENGTHS and array.shape == found[name].shape):
                for axis, size in enumerate(found[name].shape):
                    array = array.take(np.arange(size) % array.shape[axis], axis)
                found[name] = array
        return Draft(label := _with_sizes(label, sizes), [Step(label, step.function, found)], demand)

    def _stream(self, style: Style) -> Iterator[Mapping[str, Array]]:
        rng = np.random.default_rng(0)
        return (self._generator.inputs(style._replace(call=n), self._usual, rng) for n in range(_DIFFERENT_CALLS))

    def _wavering(self, sample: Probe) -> Iterator[Mapping[str, Array]]:
        """Of one frame that never changed, a model that takes out the mean would leave nothing."""
        rng, sizes = np.random.default_rng(0), self._sizes_of(sample.steps[0])
        for number in range(_DIFFERENT_CALLS):
            if self._sizes_of(step := sample.steps[number % len(sample.steps)]) == sizes:
                arrays = {name: step.inputs[name] for name in self._signals}
                varied = {name: np.asarray(x * rng.uniform(0.5, 1, x.shape), x.dtype) for name, x in arrays.items()}
                yield {**step.inputs, **varied}

    def _long_run(self, label: str, sizes: Sizes, inputs: Iterator[Mapping[str, Array]]) -> Draft:
        """As many calls as the budget allows. The `inputs` start again when they run out."""
        load = self._load(self.function, sizes)
        each = load.work + _PER_CALL + _PER_NODE * len(self._graph.nodes)
        count = int(min(max(BUDGET / each, _FEWEST_CALLS), _MOST_CALLS))
        stretch = int(max(min(count // _STRETCHES, MOST_HELD // 16 // max(load.largest, 1)), 1))

        def steps() -> Iterator[Step]:
            pool = self._spool.hold(found for _, found in zip(range(count), inputs, strict=False))
            for n in range(count - count % stretch):
                yield Step(f"{label}, step {n + 1:,}", self.function, pool[n % len(pool)], n > 0)

        return Draft(label, steps(), Demand.FULL, stretch=stretch)

    def _excerpt(self, style: Style, seed: int) -> Draft:
        return self._styled(self._ordinary_name(), style, Demand.FULL, seed=seed)

    def _styled(self, label: str, style: Style, demand: Demand, sizes: Sizes | None = None, seed: int = 0) -> Draft:
        sizes = self._usual if sizes is None else sizes
        label, rng = _with_sizes(label, sizes), np.random.default_rng(seed)
        count = STATE_STEPS if self._graph.states else 1
        steps = (
            Step(f"{label}, step {n + 1}" if count > 1 else label, self.function, inputs, continues=n > 0)
            for n, inputs in enumerate(self._generator.inputs(style, sizes, rng) for _ in range(count))
        )
        return Draft(label, steps, demand, count * self._load(self.function, sizes).work)

    def _louder(self, probe: Probe, demand: Demand) -> list[Draft]:
        """First a few times louder, with that `demand`, and then extremely so."""
        if not probe.magnitude:
            return []
        gains = {f"at ±{peak}": peak / probe.magnitude for peak in _LOUD_PEAKS if peak > _LOUDER * probe.magnitude}
        if any(map(_works_as_long_as_the_data_says, nested(self._graph.nodes))):
            gains = {}
        found = [self._scaled(probe, gain, f"{probe.label}, {how}", Demand.NONE) for how, gain in gains.items()]
        is_half = any(array.dtype == FLOAT16 for array in probe.steps[0].inputs.values())
        is_half |= any(port.half for port in self._generator.signature.inputs)
        if is_half and _LOUDER * probe.magnitude >= np.finfo(FLOAT16).max:
            return found
        return [self._scaled(probe, _LOUDER, f"{probe.label}, louder", demand), *found]

    def _scaled(self, probe: Probe, gain: float, label: str, demand: Demand, names: Sequence[str] = ()) -> Draft:
        def scaled(step: Step) -> Step:
            arrays = {
                name: np.asarray(step.inputs[name] * gain, step.inputs[name].dtype) for name in names or self._signals
            }
            title = label + step.label.removeprefix(probe.label) * step.label.startswith(probe.label)
            return replace(step, label=title, inputs={**step.inputs, **arrays})

        # One that only reports a limit is worth less of the budget.
        return Draft(label, map(scaled, probe.steps), demand, probe.load.work * (8 if demand is Demand.NONE else 1))


def _with_sizes(label: str, sizes: Sizes) -> str:
    return ", ".join([label, *(f"{symbol}={size}" for symbol, size in list(sizes.items())[:8])])


def _works_as_long_as_the_data_says(node: Node) -> bool:
    """Then a very loud input could keep a loop running, or make a tensor or a box huge."""
    places = node.op.traits.coordinates
    return bool(node.regions or (places and places(node)) or any(s.source is not None for s in node.symbols))


def _divides_by_an_integer(node: Node) -> bool:
    divides = node.op in (ops.floor_divide, ops.fmod, ops.divide)
    return divides and node.operands[1].dtype.kind in "iu" and not node.operands[1].is_constant
