"""Running a model with and without codes: what they cost together, and what each one costs alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mil_lower.comparison.losses import Loss, Tally
from mil_lower.compression.data import Model
from mil_lower.compression.running.batches import Held, array_of
from mil_lower.compression.running.sessions import Feed, Run, Session, Swaps, load_widened, run_variants
from mil_lower.graph.core import nested
from mil_lower.graph.function import Graph
from mil_lower.graph.weights import Weight
from mil_lower.progress import progress

_AT_ONCE = 12  # Weights that are tried side by side.


@dataclass
class LossMeter:
    model: Model
    graphs: Mapping[str, Graph]

    def losses(self, runs: Sequence[Run], swaps: Swaps) -> list[Loss]:
        tallies: dict[str, Tally] = {}
        for run in progress(runs, "Measuring the loss", "run"):
            exact = Session(self.graphs)
            coded = Session(self.graphs, lambda weight: swaps[weight]() if weight in swaps else load_widened(weight))
            for feed in progress(run, "Measuring the loss", "call") if len(runs) == 1 else run:
                self._add(tallies, feed, coded.run(feed), exact.run(feed))
        return [tally.loss() for tally in tallies.values()]

    def sensitivities(self, runs: Sequence[Run], swaps: Swaps) -> dict[Weight, float]:
        """The distortion that each swap does alone. It is missing for a weight that the `runs` do not reach."""
        tallies: dict[Weight, dict[str, Tally]] = {}
        called = dict.fromkeys(feed.function for run in runs for feed in run)
        read = (value.data for name in called for node in nested(self.graphs[name].nodes) for value in node.operands)
        weights = [weight for weight in dict.fromkeys(x for x in read if isinstance(x, Weight)) if weight in swaps]
        for first in progress(range(0, len(weights), _AT_ONCE), "Measuring sensitivity", "round"):
            tried = weights[first : first + _AT_ONCE]
            variants: list[Swaps] = [{}, *({weight: swaps[weight]} for weight in tried)]
            for run in runs:
                results = run_variants(self.graphs, run, variants, self._judged)
                for feed, (want, *others) in zip(run, results, strict=True):
                    for weight, got in zip(tried, others, strict=True):
                        self._add(tallies.setdefault(weight, {}), feed, got, want)
        return {weight: sum(tally.distortion for tally in found.values()) for weight, found in tallies.items()}

    def _judged(self, function: str) -> dict[str, str]:
        """The source's name for each feature."""
        return {port.feature: port.name for port in self.model.signatures[function].outputs}

    def _add(self, tallies: dict[str, Tally], feed: Feed, got: Mapping[str, Held], want: Mapping[str, Held]) -> None:
        for feature, name in self._judged(feed.function).items():
            ours, theirs = array_of(got[feature]), array_of(want[feature])
            if feed.following is not None:
                ours, theirs = (logits[..., : feed.following.shape[-1], :] for logits in (ours, theirs))
            kind = self.model.workflow.meaning(name).judged_as
            tallies.setdefault(name, Tally(name, kind)).add(ours, theirs, feed.following)
