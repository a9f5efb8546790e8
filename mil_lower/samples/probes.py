"""The inputs on which a package is judged: the user's samples, variations on them, and generated ones.

The generated probes are the same with samples and without. Those that a verdict cannot do without are always run. The
others come in order of importance, until their work passes a budget.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mil_lower.comparison.judging import Demand
from mil_lower.converters.reference import Step
from mil_lower.converters.source import Source
from mil_lower.graph import dims, ops
from mil_lower.graph.core import Node, nested
from mil_lower.graph.types import FLOAT16, Array
from mil_lower.package.manifest import Signature
from mil_lower.samples.encoder_runs import closing_run, excerpt_run, generated_runs
from mil_lower.samples.generating import Generator, Style, tokens
from mil_lower.samples.given import STATE_STEPS
from mil_lower.samples.kinds import Kind, input_kinds
from mil_lower.samples.sizes import MOST_WORK, Load, Sizes, corner_sizes, highest_sizes, load_of, usual_sizes
from mil_lower.samples.spool import Spool

BUDGET = 1.5e11  # Multiply-accumulates, for the probes that can be done without.
_QUIETER, _LOUDER = 1 / 32, 4
_LOUD_PEAKS = (32767, 255)  # Of int16 audio and of pixels, which are often fed without scaling.
_SIGNALS = (Kind.PICTURE, Kind.AUDIO, Kind.FEATURES)
_FEWEST_CALLS, _MOST_CALLS, _STRETCHES, _DIFFERENT_CALLS = 32, 2048, 16, 256  # In a long run.
_PER_CALL, _PER_NODE = 2e7, 5e5  # What Python adds to a small call, in multiply-accumulates.
_MOST_HELD, _MOST_TOGETHER = 2**24, 12  # Elements in the largest tensors of the probes that run side by side.
_END = "the end of the context"


@dataclass(frozen=True, eq=False)
class Probe:
    """A run of calls from zeroed state."""

    label: str
    steps: Sequence[Step]
    demand: Demand
    sizes: Mapping[str, int]  # Of the flexible dims.
    load: Load
    magnitude: float | None = None  # The largest in its inputs, if they are signals that can be louder or quieter.
    given: bool = False  # One of the user's samples, as it is.
    is_yours: bool = False  # One of them, or made from one.
    stretch: int = 1  # How many calls in a row are judged as one case.
    skips: bool = False  # It leaves out the middle of a context, which only the source's graphs can follow.
    repeats: bool = False  # It gives another probe's inputs to other functions.


def batches(probes: Iterable[Probe]) -> Iterator[list[Probe]]:
    """Groups that are small enough to run side by side, so that each weight is read once for all of a group."""
    batch: list[Probe] = []
    for probe in probes:
        if batch and (len(batch) == _MOST_TOGETHER or sum(p.load.largest for p in (*batch, probe)) > _MOST_HELD):
            yield batch
            batch = []
        batch.append(probe)
    if batch:
        yield batch


class _Draft(NamedTuple):
    label: str
    steps: Iterable[Step]  # Not made unless the probe is taken.
    demand: Demand
    work: float = 0  # Against the budget. With none, the probe is always taken.
    stretch: int = 1
    skips: bool = False
    repeats: bool = False


class Prober:
    def __init__(self, source: Source, signatures: Mapping[str, Signature]) -> None:
        self._source, self._spool = source, Spool()
        self._function, self._graph = next(iter(source.functions.items()))
        signature = signatures[self._function]
        self._kinds = input_kinds(self._graph, signature)
        self._generator = Generator(self._graph, signature, self._kinds, source.hints.tokenizer)
        self._signals = [
            port.name
            for port in signature.inputs
            if self._kinds[port.name] in _SIGNALS and np.dtype(port.dtype).kind in "fc" and not port.image
        ]
        self._generates = bool(source.decoder or source.encoder_decoder)
        self._loads: dict[tuple[object, ...], Load] = {}

    def probes(self, samples: Sequence[Sequence[Step]] = (), more: int = 0) -> list[Probe]:
        """`samples` holds the calls for each of the user's samples. `more` asks for further ordinary inputs."""
        given = [
            replace(self._probe(_Draft(steps[0].label, steps, Demand.FULL), steps), given=True, is_yours=True)
            for steps in samples
        ]
        varied = self._taken(self._variations(given)) if given and not self._generates else []
        drafts = self._prompts() if self._source.decoder else self._answers() if self._generates else self._generated()
        extra = [] if self._generates else self._excerpts(0.6, 1, more)
        return [*given, *(replace(probe, is_yours=True) for probe in varied), *self._taken([*drafts, *extra])]

    def excerpts(self, start: float, end: float, count: int) -> list[Probe]:
        """Ordinary inputs with only that share of the photo, the speech and the text, or else their own noise."""
        return [self._probe(draft) for draft in self._excerpts(start, end, count) if draft.work <= MOST_WORK]

    def positive(self, sizes: Iterable[Mapping[str, int]]) -> list[Probe]:
        """For sizes at which the other probes were outside the model's domain."""
        wanted = [{s: found[s.name] for s in self._usual} for found in sizes if not self._generates]
        drafts = (
            self._styled("positive values", Style("positive", "any", 1, padding=0), Demand.FULL, n) for n in wanted
        )
        return self._taken(draft._replace(work=0) for draft in drafts if self._signals)

    def stirring(self) -> Iterator[Probe]:
        """More to try for an output that the usual probes left empty or all zeros: other noise, ever louder."""
        for seed, gain in enumerate(() if self._generates else (1, 4, 16, 64)):
            noise = self._styled("other noise", Style("noise", "any"), Demand.FULL, seed=seed + 1)
            if noise.work <= BUDGET / 4:
                yield self._probe(self._scaled(self._probe(noise), gain, f"other noise, times {gain}", Demand.ROUGH))

    def _taken(self, drafts: Iterable[_Draft]) -> list[Probe]:
        found: dict[bytes, Probe] = {}
        spent = 0.0
        for draft in drafts:
            if spent + draft.work <= BUDGET:
                probe = self._probe(draft)
                spent += draft.work * (found.setdefault(_digest(probe.steps), probe) is probe)
        return list(found.values())

    @cached_property
    def _usual(self) -> Sizes:
        return usual_sizes(self._graph, self._kinds)

    @cached_property
    def _highest(self) -> list[Sizes]:
        return highest_sizes(self._graph, self._usual, BUDGET / 2) if self._usual else []

    def _recordings(self) -> list[str]:
        kinds = self._kinds.values()
        has_text = Kind.TOKENS in kinds and self._source.hints.tokenizer is not None
        return ["a photo"] * (Kind.PICTURE in kinds) + ["speech"] * (Kind.AUDIO in kinds) + ["text"] * has_text

    def _ordinary_name(self) -> str:
        return " and ".join(self._recordings()) or (
            "frequent tokens" if Kind.TOKENS in self._kinds.values() else "noise"
        )

    def _generated(self) -> Iterator[_Draft]:
        kinds, name = set(self._kinds.values()), self._ordinary_name()
        # What a model makes of noise counts only if nothing else does.
        unreal = Demand.ROUGH if self._recordings() else Demand.FULL
        for number, sample in enumerate(self._source.samples, 1):
            yield _Draft(label := f"example {number}", [Step(label, self._function, sample)], Demand.FULL)
        first = self._probe(self._styled(name, Style(), Demand.FULL))
        yield _Draft(first.label, first.steps, Demand.FULL)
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

    def _variations(self, given: Sequence[Probe]) -> Iterator[_Draft]:
        """Only the user knows the scale of the floats, so these keep the samples' own."""
        loudest = max(given, key=lambda probe: probe.magnitude or 0)
        yield from (draft._replace(work=0) for draft in self._with_larger_settings(loudest))
        if not self._signals:
            return
        loud, step = self._louder(loudest, Demand.ROUGH), loudest.steps[0]
        yield from (draft._replace(work=0) for draft in loud[:1])
        for sizes in self._highest if Kind.PICTURE not in self._kinds.values() else ():
            long = self._probe(self._repeated(loudest.label, step, sizes, Demand.FULL))
            yield _Draft(long.label, long.steps, Demand.FULL)
            yield from self._louder(long, Demand.ROUGH)[:1]
        for sizes in corner_sizes(self._graph, self._usual):
            if (work := self._load(self._function, sizes).work) <= BUDGET:
                yield self._repeated(loudest.label, step, sizes, Demand.ROUGH)._replace(work=work)
        if self._graph.updates:
            yield self._long_run(f"{loudest.label}, a long run", self._sizes_of(step), self._wavering(loudest))
        yield self._scaled(loudest, _QUIETER, f"{loudest.label}, quieter", Demand.ROUGH)
        yield from loud[1:]

    def _with_larger_settings(self, probe: Probe) -> Iterator[_Draft]:
        if names := [name for name, kind in self._kinds.items() if kind is Kind.SETTINGS]:
            yield self._scaled(probe, _LOUDER, f"{probe.label}, larger settings", Demand.ROUGH, names)

    def _repeated(self, label: str, step: Step, sizes: Sizes, demand: Demand) -> _Draft:
        """The sample repeated or cut to other sizes. Positions, masks and lengths are made anew."""
        found = self._generator.inputs(Style(), sizes, np.random.default_rng(0))
        for name, array in step.inputs.items():
            if name in self._signals or (self._kinds[name] is not Kind.LENGTHS and array.shape == found[name].shape):
                for axis, size in enumerate(found[name].shape):
                    array = array.take(np.arange(size) % array.shape[axis], axis)
                found[name] = array
        return _Draft(label := _with_sizes(label, sizes), [Step(label, step.function, found)], demand)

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

    def _long_run(self, label: str, sizes: Sizes, inputs: Iterator[Mapping[str, Array]]) -> _Draft:
        """As many calls as the budget allows. The `inputs` start again when they run out."""
        load = self._load(self._function, sizes)
        each = load.work + _PER_CALL + _PER_NODE * len(self._graph.nodes)
        count = int(min(max(BUDGET / each, _FEWEST_CALLS), _MOST_CALLS))
        stretch = int(max(min(count // _STRETCHES, _MOST_HELD // 16 // max(load.largest, 1)), 1))

        def steps() -> Iterator[Step]:
            pool = self._spool.hold(found for _, found in zip(range(count), inputs, strict=False))
            for n in range(count - count % stretch):
                yield Step(f"{label}, step {n + 1:,}", self._function, pool[n % len(pool)], n > 0)

        return _Draft(label, steps(), Demand.FULL, stretch=stretch)

    def _prompts(self) -> Iterator[_Draft]:
        decoder, graphs, tokenizer = self._source.decoder, self._source.functions, self._source.hints.tokenizer
        assert decoder is not None
        name, rng = "text" if tokenizer else "frequent tokens", np.random.default_rng(0)

        def prompt(label: str, style: Style) -> list[Step]:
            ids = tokens(style, decoder.probe_length, decoder.vocab_size, tokenizer, rng)
            return list(_labelled(label, decoder.steps({"input_ids": ids}, graphs)))

        yield _Draft(name, first := prompt(name, Style()), Demand.FULL)
        each = self._load("prefill", {}).work
        if decoder.context > decoder.probe_length:
            ids = tokens(Style(excerpt=(0, 1)), decoder.context, decoder.vocab_size, tokenizer, rng).tolist()
            skips = each * decoder.context / decoder.chunk > BUDGET and decoder.context > 4 * decoder.chunk
            yield _Draft(_END, _labelled(_END, decoder.closing_steps(ids, graphs, skips)), Demand.FULL, skips=skips)
        for steps in decoder.other_runs(first[0], graphs):
            yield _Draft(name, _labelled(name, steps), Demand.FULL, repeats=True)
        yield _Draft("special tokens", prompt("special tokens", Style(tokens="special")), Demand.ROUGH, each)

    def _answers(self) -> Iterator[_Draft]:
        facts = self._source.encoder_decoder
        assert facts is not None
        for number, (label, steps, demand) in enumerate(generated_runs(self._source, facts)):
            yield _Draft(
                label, steps, demand, sum(self._load(step.function, {}).work for step in steps) if number else 0
            )
        skips = facts.context > facts.probe_length + facts.chunk
        yield _Draft(_END, closing_run(self._source, facts, _END), Demand.FULL, skips=skips)

    def _excerpts(self, start: float, end: float, count: int) -> Iterator[_Draft]:
        source = self._source
        for number in range(count):
            first = start + (end - start) * number / (2 * count)
            style = Style(padding=0, mirrors=bool(number % 2), excerpt=(first, first + (end - start) / 2))
            seed = round(start * 1000) + number + 1
            if decoder := source.decoder:
                rng = np.random.default_rng(seed)
                ids = tokens(style, decoder.probe_length, decoder.vocab_size, source.hints.tokenizer, rng)
                yield _Draft("text", decoder.steps({"input_ids": ids}, source.functions), Demand.FULL)
            elif facts := source.encoder_decoder:
                yield _Draft(*excerpt_run(source, facts, style, seed), Demand.FULL)
            else:
                yield self._styled(self._ordinary_name(), style, Demand.FULL, seed=seed)

    def _styled(self, label: str, style: Style, demand: Demand, sizes: Sizes | None = None, seed: int = 0) -> _Draft:
        sizes = self._usual if sizes is None else sizes
        label, rng = _with_sizes(label, sizes), np.random.default_rng(seed)
        count = STATE_STEPS if self._graph.states else 1
        steps = (
            Step(f"{label}, step {n + 1}" if count > 1 else label, self._function, inputs, continues=n > 0)
            for n, inputs in enumerate(self._generator.inputs(style, sizes, rng) for _ in range(count))
        )
        return _Draft(label, steps, demand, count * self._load(self._function, sizes).work)

    def _louder(self, probe: Probe, demand: Demand) -> list[_Draft]:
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

    def _scaled(self, probe: Probe, gain: float, label: str, demand: Demand, names: Sequence[str] = ()) -> _Draft:
        def scaled(step: Step) -> Step:
            arrays = {
                name: np.asarray(step.inputs[name] * gain, step.inputs[name].dtype) for name in names or self._signals
            }
            title = label + step.label.removeprefix(probe.label) * step.label.startswith(probe.label)
            return replace(step, label=title, inputs={**step.inputs, **arrays})

        # One that only reports a limit is worth less of the budget.
        return _Draft(label, map(scaled, probe.steps), demand, probe.load.work * (8 if demand is Demand.NONE else 1))

    def _probe(self, draft: _Draft, held: Sequence[Step] | None = None) -> Probe:
        steps = self._spool.hold(draft.steps) if held is None else held
        loads, peaks = [], []
        for step in steps[:_DIFFERENT_CALLS]:
            loads.append(self._load(step.function, self._sizes_of(step)))
            arrays = [np.abs(step.inputs[name]) for name in self._signals if name in step.inputs]
            peaks += [float(array.max(initial=0, where=np.isfinite(array))) for array in arrays]
        load = Load(sum(one.work for one in loads) * len(steps) / len(loads), max(one.largest for one in loads))
        sizes = {symbol.name: size for symbol, size in self._sizes_of(steps[0]).items()}
        magnitude = max(peaks, default=None)
        probe = Probe(draft.label, steps, draft.demand, sizes, load, magnitude)
        return replace(probe, stretch=draft.stretch, skips=draft.skips, repeats=draft.repeats)

    def _sizes_of(self, step: Step) -> Sizes:
        inputs = self._source.functions[step.function].inputs
        return {s: n for name, v in inputs.items() for s, n in dims.solve(v.shape, step.inputs[name].shape).items()}

    def _load(self, function: str, sizes: Sizes) -> Load:
        if (key := (function, frozenset(sizes.items()))) not in self._loads:
            self._loads[key] = load_of(self._source.functions[function], sizes)
        return self._loads[key]


def _with_sizes(label: str, sizes: Sizes) -> str:
    return ", ".join([label, *(f"{symbol}={size}" for symbol, size in list(sizes.items())[:8])])


def _labelled(label: str, steps: Iterable[Step]) -> Iterator[Step]:
    return (replace(step, label=f"{label}, {step.label}") for step in steps)


def _works_as_long_as_the_data_says(node: Node) -> bool:
    """Then a very loud input could keep a loop running, or make a tensor or a box huge."""
    places = node.op.traits.coordinates
    return bool(node.regions or (places and places(node)) or any(s.source is not None for s in node.symbols))


def _divides_by_an_integer(node: Node) -> bool:
    divides = node.op in (ops.floor_divide, ops.fmod, ops.divide)
    return divides and node.operands[1].dtype.kind in "iu" and not node.operands[1].is_constant


def _digest(steps: Sequence[Step]) -> bytes:
    """The same for runs that are the same."""
    digest = hashlib.sha1(str(len(steps)).encode(), usedforsecurity=False)
    for step in steps[:STATE_STEPS]:
        for array in step.inputs.values():
            digest.update(f"{step.function}{array.shape}".encode())
            digest.update(np.ravel(array).view(np.uint8).data)
    return digest.digest()
