"""Running a model with and without codes: what they cost together, and what each one costs alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mil_lower.comparison.losses import Loss, Tally
from mil_lower.compression.data import Data, Model
from mil_lower.compression.running.batches import Held, array_of
from mil_lower.compression.running.sessions import Feed, Run, Session, Swaps, load_widened, run_variants
from mil_lower.graph.core import nested
from mil_lower.graph.function import Graph
from mil_lower.graph.weights import Weight
from mil_lower.progress import meter, progress

_AT_ONCE = 12  # Weights that are tried side by side.
_ALL = slice(None)
Results = Mapping[str, Held]


@dataclass
class LossMeter:
    model: Model
    graphs: Mapping[str, Graph]

    def losses(self, data: Data, swaps: Swaps) -> tuple[list[Loss], list[Loss]]:
        """Of each output: on all but the chats, and on those."""
        tallies, on_chats = dict[str, Tally](), dict[str, Tally]()
        with meter(sum(map(len, data.runs)), "Measuring the loss", "call") as advance:
            for run in data.runs:
                exact = Session(self.graphs)
                coded = Session(
                    self.graphs, lambda weight: swaps[weight]() if weight in swaps else load_widened(weight)
                )
                for feed in run:
                    got, want = coded.run(feed), exact.run(feed)
                    self._add(tallies, feed, got, want, slice(-data.chats or None))
                    if data.chats and feed.following is not None:
                        self._add(on_chats, feed, got, want, slice(-data.chats, None))
                    del got, want
                    advance(1)
        return [tally.loss() for tally in tallies.values()], [tally.loss() for tally in on_chats.values()]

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

    def _add(self, tallies: dict[str, Tally], feed: Feed, got: Results, want: Results, rows: slice = _ALL) -> None:
        """`rows` chooses among a language model's sequences."""
        for feature, name in self._judged(feed.function).items():
            ours, theirs, following = array_of(got[feature]), array_of(want[feature]), feed.following
            if following is not None:
                following = following[rows]
                ours, theirs = (logits[rows][..., : following.shape[-1], :] for logits in (ours, theirs))
            kind = self.model.workflow.meaning(name).judged_as
            tallies.setdefault(name, Tally(name, kind)).add(ours, theirs, following)
