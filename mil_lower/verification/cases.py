"""Turning a probe's results into `Case`s for a `Judge`. In a long run, a stretch of several calls is one case."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mil_lower.comparison.judging import USUAL_SNR, Case, Demand, Goal, distance, is_mostly_noise
from mil_lower.graph.core import Node
from mil_lower.graph.evaluation import INPUT_ERRORS
from mil_lower.graph.types import Array
from mil_lower.samples.probes import Probe
from mil_lower.samples.spool import Spool
from mil_lower.verification.expecting import Expectation, Results
from mil_lower.verification.pictures import without_rounding
from mil_lower.verification.ties import disturbed_runs

Noises = Sequence[Mapping[str, float]]  # For each stretch of a probe.

_STEADY = 6  # In dB beyond the goal. A source that repeats itself this well excuses nothing.


def cases_of(
    expected: Expectation, probe: Probe, got: Iterable[Mapping[str, Array]], noises: Noises = (), foreign: bool = False
) -> Iterator[dict[str, Case]]:
    """For each stretch that `got` covers, a case for each result that the source gives."""
    pairs = zip(_stretches(got, probe.stretch), _stretches(expected.results[probe], probe.stretch), strict=False)
    for number, (ours, theirs) in enumerate(pairs):
        step, cases = probe.steps[(number + 1) * probe.stretch - 1], {}
        signature = expected.signatures[step.function]
        ports = {port.name: port for port in signature.outputs}
        is_open_ended = any("?" in port.shape for port in signature.outputs)
        for key in (key for key in theirs if key in ours):
            array, want, is_random = ours[key], theirs[key], key in expected.random[probe]
            if key in ports and (pixels := ports[key].image):
                calls = zip(array, want, strict=True) if probe.stretch > 1 else [(array, want)]
                array = np.reshape([without_rounding(pixels, *call) for call in calls], array.shape)
            if (foreign or is_open_ended) and array.squeeze().shape == want.squeeze().shape:
                array = array.reshape(want.shape)
            if is_random and is_open_ended:  # Even its length is random.
                array = np.resize(array, want.shape)
            # Late in a long run, what counts of a state is what it does to the outputs.
            demand = min(probe.demand, Demand.ROUGH) if probe.stretch > 1 and key not in ports else probe.demand
            demand = min(demand, Demand.ROUGH) if step.is_rough and not expected.compresses else demand
            noise = noises[number].get(key, 0) if noises else 0
            case = Case(step.label, array, want, demand, False, probe.stretch, noise)
            if is_random:  # A little noise on an output leaves the rest of it to compare.
                case = case._replace(noise=max(noise, expected.random[probe][key]))
                case = case._replace(is_random=not case.noise or is_mostly_noise(case))
            cases[key] = case
        yield cases


def _stretches(results: Iterable[Mapping[str, Array]], length: int) -> Iterator[Mapping[str, Array]]:
    """The results of each `length` calls in a row, stacked. Those whose shapes differ are laid end to end."""
    steps = iter(results)
    while len(calls := list(itertools.islice(steps, length))) == length:
        yield calls[0] if length == 1 else {key: _joined([call[key] for call in calls]) for key in calls[0]}


def _joined(arrays: Sequence[Array]) -> Array:
    return np.stack(arrays) if len({array.shape for array in arrays}) == 1 else np.concatenate(arrays, None)


def own_noise(expected: Expectation, probe: Probe, loose: Collection[Node], goal: Goal, end: int) -> Noises:
    """How far the source's results move in the first `end` steps when near ties fall otherwise.

    Its own rounding counts too: if the source is chaotic there, the input proves nothing.
    """
    if (key := (probe, end, frozenset(loose))) not in expected.noises:
        steady = replace(goal, min_snr=min(goal.min_snr, USUAL_SNR) + _STEADY, max_kl=None, is_coarse=False)
        runs = disturbed_runs(expected.source, probe.steps[:end], loose, goal.min_snr)
        plain, *disturbed = (map(expected.visible, run) for run in runs)
        try:
            others = [Spool().hold(run) for run in disturbed]
            # Most often they agree with the source's runtime, which spares the plain run.
            found = _distances(expected, probe, steady, expected.results[probe][:end], others)
            expected.noises[key] = _distances(expected, probe, steady, plain, others) if any(found) else found
        except INPUT_ERRORS:  # The noise made values that the model does not take.
            expected.noises[key] = []
    return expected.noises[key]


def _distances(
    expected: Expectation, probe: Probe, goal: Goal, plain: Iterable[Mapping[str, Array]], others: Sequence[Results]
) -> list[dict[str, float]]:
    """For each stretch, how far the others are from `plain`, in the results in which one of them misses the goal."""
    found = list[dict[str, float]]()
    for want, *rest in zip(*(_stretches(run, probe.stretch) for run in (plain, *others)), strict=True):
        found.append({})
        for name in want.keys() & rest[0].keys():
            judge = expected.judge(name, goal, probe.is_yours)
            cases = [Case("", other[name], want[name], probe.demand, calls=probe.stretch) for other in rest]
            if not all(judge(case).passed for case in cases):
                found[-1][name] = max(distance(case.got, case.want) for case in cases)
    return found
