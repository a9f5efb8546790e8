"""Answering a module that asks about a tensor's numbers while it is exported, when there are no numbers.

- What follows from weights, and from buffers that never change, is computed.
- A question of how much a mask selects, as in `if rows.numel() == 0: continue`, is answered for the general case.
  A loop over what is selected runs for everything. `shortcuts.py` must then show that this loses nothing.
- For any other yes or no, the module is exported with both. It converts if all the ways on which it does not raise
  compute the same, as with a check or a warning.
"""

from __future__ import annotations

import dis
import linecache
import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import sympy
import torch

from mil_lower.converters.torch_import.failures import LOOP_ADVICE, quoted
from mil_lower.converters.torch_import.frames import callers, place_of, user_place
from mil_lower.converters.torch_import.origins import is_model_code, is_users
from mil_lower.converters.torch_import.plain_numbers import PlainNumbers
from mil_lower.converters.torch_import.private import ASKING_FILES, ASSERT, GuardOnDataDependentSymNode
from mil_lower.converters.torch_import.tape import ALL, Count, Tape
from mil_lower.graph.errors import UnsupportedError

Site = Hashable  # A place in the code, with the calls that lead to it.

USUAL_COUNT = 16  # Of selected elements. What the module does with so many is its general case.
_LEAVES = re.compile("JUMP|FOR_ITER|RETURN|YIELD|RAISE")  # Instructions after which another than the next may run.
_MOST_EXPORTS = 48
_MOST_ASKED_BY_ONE_CALL = 300  # More can only be a loop that the answer keeps going.


class Again(BaseException):
    """Something has been learnt, and the export must start over. The module's own `except` must not catch this."""


@dataclass
class Question:
    answer: bool
    place: tuple[str, int] | None
    count: Count | None  # If it asks how much is selected.
    is_shortcut: bool  # It does, and has the answer for the general case.
    buffers: Sequence[str] = ()  # Those behind it that the module changes.
    is_loop: bool = False  # It asks whether everything is selected, for a loop over what is.
    times: int = 0
    conditions: list[Any] = field(default_factory=list)  # With a count: each that was asked, as a symbolic bool.
    counts: list[Count] = field(default_factory=list)

    @property
    def limit(self) -> int:
        """The last count at which the answer changes. 0 if it only asks whether nothing or everything is selected."""
        changes = [n for count in self.counts for n in count.telling() if n > 1 and count.at(n) != count.at(n - 1)]
        return max(set(changes) - {ALL}, default=0)

    def refusal(self, reason: str = "") -> UnsupportedError:
        if self.is_loop:
            reason, advice = ": it loops over what a mask selects", LOOP_ADVICE
        elif self.buffers:
            advice = f"It depends on '{self.buffers[0]}', which the module also changes. If the first call only sets "
            advice += "the module up, call it once before converting. Otherwise use torch.where or torch.cond"
        else:
            advice = "Compute both sides and choose with torch.where, or use torch.cond or torch.while_loop"
        lines = [f"the module's control flow is data-dependent{reason}", self.place and quoted(self.place), advice]
        return UnsupportedError("\n".join(filter(None, lines)))


@dataclass
class Lessons:
    """What earlier exports of a module have shown."""

    numbers: PlainNumbers = field(default_factory=PlainNumbers)
    changing: set[str] = field(default_factory=set)  # Buffers that the module asks about and also writes.
    reversed: set[Site] = field(default_factory=set)  # Shortcuts whose other side is the general one.
    loops: set[Site] = field(default_factory=set)  # Selections that Python loops over.


class Interview:
    """The questions of one export. Those at the sites in `given` have their answers already."""

    def __init__(self, given: Mapping[Site, bool], lessons: Lessons) -> None:
        self.given, self.lessons = given, lessons
        self.questions: dict[Site, Question] = {}
        self.lengths: dict[Any, Site] = {}  # Of the selections that could be given everything, by their symbols.
        self._answers: dict[Any, bool] = {}
        self.last: Question | None = None
        self._last_frames: list[FrameType] = []
        self._by_call: Counter[tuple[Any, int]] = Counter()

    def answer(self, tape: Tape, formula: Any, kind: type, ask: Callable[[], Any]) -> Any:
        if kind is not bool and formula.free_symbols and (asker := _asker()) and self.lessons.numbers.learn(asker):
            raise Again
        try:
            return ask()
        except GuardOnDataDependentSymNode:
            if not tape.recorder.is_current():
                raise
            if not (formula := tape.known(formula, self.lessons.changing)).free_symbols:
                return formula
            if not (kind is bool and _asker()):
                if kind is bool and (usual := tape.for_any_length(formula)) is not None:
                    return sympy.sympify(usual)  # An op asks, to skip its work. It is recorded whole in any case.
                if loops := {self.lengths[symbol] for symbol in formula.free_symbols & self.lengths.keys()}:
                    self.lessons.loops |= loops
                    raise Again from None
                raise
        if (earlier := self._answers.get(formula)) is None:
            earlier = self._answers[formula] = self._decide(tape, formula)
            self._answers[~formula] = not earlier
        return sympy.sympify(earlier)

    def select_all(self, site: Site, mask: Any, selects_all: torch.Tensor) -> None:
        """Notes that the trace takes this mask to select everything."""
        count = Count(lambda count: count == ALL, (mask,))
        question = self.questions.setdefault(site, Question(True, user_place(), count, True, is_loop=True))
        question.counts.append(count)
        question.conditions.append(selects_all)

    def _decide(self, tape: Tape, formula: Any) -> bool:
        frames, condition = list(callers()), tape.sizes.asked()
        site = frames[0].f_lasti, *map(place_of, frames)
        count = tape.as_count(formula)
        if site not in self.questions:
            guess = count is not None and count.at(USUAL_COUNT) != (site in self.lessons.reversed)
            answer = self.given.get(site, guess)
            buffers = sorted(tape.paths_behind(formula) & self.lessons.changing) if self.lessons.changing else []
            self.questions[site] = Question(answer, user_place(), count, bool(count) and answer == guess, buffers)
        self.last = question = self.questions[site]
        self._last_frames = frames
        question.times += 1
        self._by_call[call := (frames[0], frames[0].f_lasti)] += 1
        is_while = linecache.getline(*place_of(frames[0])).lstrip().startswith("while ")
        if is_while or self._by_call[call] > _MOST_ASKED_BY_ONE_CALL or (question.count and not count):
            raise question.refusal()
        if count:
            question.counts.append(count)
            question.conditions.append(condition)
        return question.answer

    def is_check(self, error: BaseException) -> bool:
        """Whether the module itself raised this, on its first look at the question that it asked last."""
        if self.last is None or self.last.times != 1 or not (is_rejection(error) or _is_in_message(error)):
            return False
        frame = _tracebacks(error)[-1].tb_frame
        return frame in self._last_frames or _is_in_message(error) or not _may_reject_symbol(frame)


def _is_in_message(error: BaseException) -> bool:
    """Whether the module was about to raise in any case, as when it lists the bad numbers for its message."""
    for entry in _tracebacks(error):
        code = entry.tb_frame.f_code
        if is_users(code.co_filename) and dis.opname[code.co_code[entry.tb_lasti]] != "RAISE_VARARGS":
            later = (step.opname for step in dis.get_instructions(code) if step.offset > entry.tb_lasti)
            if next(filter(_LEAVES.search, later), None) == "RAISE_VARARGS":
                return True
    return False


def _may_reject_symbol(frame: FrameType) -> bool:
    """Code that wants a `float` raises for a symbolic one, but would not have raised outside an export."""
    has_symbol = any(isinstance(item, torch.SymInt | torch.SymFloat) for item in frame.f_locals.values())
    return has_symbol and "isinstance" in frame.f_code.co_names


def _asker() -> FrameType | None:
    frame = next(callers(), None)
    return frame if frame and is_model_code(frame.f_code.co_filename) else None


def is_rejection(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` in the module's own code is the cause, and not an op that failed."""
    if isinstance(error, SystemExit):
        return True
    frames = [(entry.tb_frame.f_code, entry.tb_lasti) for entry in _tracebacks(error)]
    code, offset = frames[-1]
    files = [code.co_filename for code, _ in frames if code.co_filename not in ASKING_FILES]
    return dis.opname[code.co_code[offset]] == "RAISE_VARARGS" and (code is ASSERT.__code__ or is_model_code(files[-1]))


def _tracebacks(error: BaseException) -> list[Any]:
    found, entry = [], error.__traceback__
    while entry is not None:
        found.append(entry)
        entry = entry.tb_next
    return found


class Way(NamedTuple):
    """How an export went with some answers."""

    interview: Interview
    outline: Any = None  # Equal for ways that compute the same.
    result: Any = None
    error: BaseException | None = None
    is_rejected: bool = False  # The module raised the error, so it has no result on this way.


def settle(attempt: Callable[[Mapping[Site, bool], bool], Way], may_drop: bool) -> Way:
    """The one way that stands for all. `attempt` takes answers, and whether more than an outline is needed.

    With `may_drop`, the other side of a question about a count is tried only if the module rejects the general one.
    """
    exports = 0

    def explore(given: Mapping[Site, bool], is_needed: bool) -> Way:
        nonlocal exports
        exports += 1
        way = attempt(given, is_needed)
        asked = [(site, question) for site, question in way.interview.questions.items() if site not in given]
        while asked:
            site, question = asked.pop()
            if question.is_loop or (question.count and may_drop and not way.is_rejected):
                continue
            if exports > _MOST_EXPORTS:
                raise question.refusal(", in too many places to try each")
            answers = {**given, **{s: q.answer for s, q in asked}, site: not question.answer}
            other = explore(answers, is_needed and way.is_rejected)
            if way.is_rejected:
                way = way if other.is_rejected else other
            elif not other.is_rejected and (other.outline != way.outline or dropped(other) - dropped(way)):
                raise question.refusal()
        return way

    def dropped(way: Way) -> set[Site]:
        return {site for site, question in way.interview.questions.items() if question.is_shortcut and may_drop}

    return explore({}, True)
