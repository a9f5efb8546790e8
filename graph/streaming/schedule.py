"""What the caller of a streamed graph has to know."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Series:
    """An input or an output that runs over time."""

    axis: int
    steps: int  # In each call.
    delay: int = 0  # The steps to drop at the start.
    # Its steps for a clip of 0, 1, 2, ... steps. The list covers one period of the strides, and longer clips repeat it.
    lengths: list[int] = field(default_factory=lambda: [0])
    stacks: bool = False  # A call's array lacks the axis, and is one step.

    def __post_init__(self) -> None:
        if self.steps < 1 or min(self.axis, self.delay) < 0 or not self.lengths:
            raise ValueError(f"a series has {self.steps} steps on axis {self.axis}, and a delay of {self.delay}")


@dataclass(frozen=True)
class Stream:
    """Each call takes `chunk` steps of the dim that is time. Inputs that are not listed are the same in each call."""

    chunk: int
    inputs: dict[str, Series]
    outputs: dict[str, Series]
    # If the last outputs depend on where the clip ends, the input that tells: how many steps have been given after the
    # end, with those of this call. It is 0 while the clip lasts.
    padding: str | None = None

    def __post_init__(self) -> None:
        if self.chunk < 1 or not self.inputs or not self.outputs:
            raise ValueError(f"a stream has a chunk of {self.chunk}, or lacks inputs or outputs")

    def length(self, series: Series, clip: int) -> int:
        """How many steps a series has for a clip of that many."""
        return max(self._length(series, clip), 0)

    def after_end(self, call: int, clip: int) -> int:
        """The steps that have been given after the end of a clip, by the call of that number."""
        return max((call + 1) * self.chunk - clip, 0)

    def before_end(self, series: Series, after_end: int) -> int:
        """How many of an output's steps in such a call lie before its end."""
        return min(max(self._length(series, self.chunk - after_end) + series.delay, 0), series.steps)

    def calls(self, clip: int) -> int:
        """How many calls give all the outputs for a clip."""
        needed = [-(-(self.length(one, clip) + one.delay) // one.steps) for one in self.outputs.values()]
        return max(-(-clip // self.chunk), *needed)

    def _length(self, series: Series, clip: int) -> int:
        rest = clip % len(series.lengths)
        return (clip - rest) * series.steps // self.chunk + series.lengths[rest]
