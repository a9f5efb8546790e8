"""How pictures enter a language model's prompt: each stands there as a run of tokens, and has a vector for each."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import FLOAT32, INT32, Array
from mil_lower.workflow.picture import Picture, Size
from mil_lower.workflow.tiling import Tiling

PIXELS, GRID = "pixel_values", "grid"  # The encoder's inputs. The second is for a sheet: its cells across and down.
FEATURES = "features"  # [1, tokens, width]. The encoder gives them, and the function that looks takes them.
# For each token that it takes, how many of its picture's are left. For text it is 0, or negative if that sees ahead.
LEFT = "picture_tokens_left"
POSITIONS = "position_ids"  # [3, tokens], if a token's position has a row and a column too.


@dataclass(frozen=True, eq=False)
class Encoded:
    """A picture as the encoder gave it."""

    features: Array  # [tokens, width]
    grid: Size


@dataclass(frozen=True)
class Shown:
    """A picture in a prompt."""

    picture: Encoded
    places: Sequence[int]  # Of its tokens.
    prompt: Sequence[int] = ()  # All its ids, if they all see each other.

    @property
    def span(self) -> range:
        """The places whose keys and values may depend on what comes later within it."""
        return range(len(self.prompt)) if self.prompt else range(self.places[0], self.places[-1] + 1)


@dataclass(frozen=True)
class Sight:
    encoder: str  # The function.
    marker: str  # What a text or a chat template writes for a picture.
    placeholder: str  # The token that stands for a vector.
    token: int  # Its id.
    # What takes the marker's place, by the grid, as in "4x3", or "" for any. A placeholder there stands for a run.
    texts: dict[str, str]
    run: int | None = None  # The tokens in each. Without it, as many as the picture has.
    tiling: Tiling | None = None  # Without it, the picture is framed for one call of the encoder.
    grid: list[int] | None = None  # Of its tokens then, if positions need that.
    has_grid_positions: bool = False
    is_whole: bool = False  # A picture's tokens all see each other, so one call must read them.
    has_whole_prompt: bool = False  # So do all those of the prompt.
    row_end: str = ""  # What stands between the rows of a sheet's tokens.
    ending: str = ""  # What follows a prompt that has pictures.
    usual_prompt: str = ""  # For a picture that comes without a text.
    text_gets_special_tokens: bool = True  # From the tokenizer.
    chat_gets_special_tokens: bool = False

    def __post_init__(self) -> None:
        grids = self.tiling.grids() if self.tiling and not self.has_sheet else []
        if not (self.marker and self.placeholder) or (self.run or 1) < 1 or len(self.grid or "xy") != 2:
            raise ValueError(self)
        if "" not in self.texts and not (grids and all(grid_name(grid) in self.texts for grid in grids)):
            raise ValueError("some grid has no text")

    @property
    def has_sheet(self) -> bool:
        return self.tiling is not None and self.tiling.has_sheet

    def calls(self, image: Image.Image, framing: Picture, size: Size) -> tuple[list[dict[str, Any]], Size]:
        """The inputs of each call of the encoder, which takes pictures of that size. And the picture's grid."""
        if (tiling := self.tiling) is None:
            across, down = self.grid or (1, 1)
            return [{PIXELS: framing.frame(image, size)}], (across, down)
        across = size[0] // tiling.cell
        grid = tiling.grid(image.size, across * (size[1] // tiling.cell))
        cells = tiling.cells(image, grid, framing.filter)
        if not self.has_sheet:
            return [{PIXELS: tile} for tile in cells], grid
        sheet = Image.new(image.mode, size)
        for number, cell in enumerate(cells):
            sheet.paste(cell, (number % across * tiling.cell, number // across * tiling.cell))
        return [{PIXELS: sheet, GRID: np.array(grid, INT32)}], grid

    def encoded(self, outputs: Sequence[Array], grid: Size, picture: Size) -> Encoded:
        """From the features of each call, for a picture of that size."""
        features = np.concatenate([rows[0] for rows in outputs])
        if self.tiling and self.tiling.rule == "canvas":
            return Encoded(features[self.tiling.kept(picture, grid, math.isqrt(outputs[0].shape[1]))], grid)
        return Encoded(features[: grid[0] * grid[1]] if self.has_sheet else features, grid)

    def text(self, grid: Size, tokens: int) -> str:
        """What takes the place of a marker."""
        rows = grid[1] if self.row_end else 1
        run = self.row_end.join([self.placeholder * ((self.run or tokens) // rows)] * rows)
        return (self.texts.get(grid_name(grid)) or self.texts[""]).replace(self.placeholder, run)

    def prompt(
        self, text: str, pictures: Sequence[Encoded], tokenize: Callable[[str], Sequence[int]]
    ) -> tuple[list[int], list[Shown]]:
        """The ids of a text that has a marker for each picture."""
        first, *rest = text.split(self.marker)
        for picture, after in zip(pictures, rest, strict=True):
            first += self.text(picture.grid, len(picture.features)) + after
        ids = list(tokenize(first + self.ending * bool(pictures)))
        places, whole = np.flatnonzero(np.equal(ids, self.token)).tolist(), tuple(ids * self.has_whole_prompt)
        ends = np.cumsum([0, *(len(picture.features) for picture in pictures)]).tolist()
        if pictures and len(places) != ends[-1]:
            raise InvalidError(f"the prompt has {self.placeholder} outside its pictures: take that out of the text")
        return ids, [Shown(one, places[a:b], whole) for one, a, b in zip(pictures, ends, ends[1:], strict=False)]

    def stop(self, shown: Sequence[Shown], start: int, stop: int) -> int:
        """Where a call must end, so that it does not take only the first part of a whole picture."""
        cut = (one.places[0] for one in shown if self.is_whole and start < one.places[0] < stop <= one.places[-1])
        return next(cut, stop)

    def features(self, shown: Sequence[Shown], start: int, stop: int, shape: Sequence[Any]) -> dict[str, Array]:
        """The inputs with which a call looks at the tokens from `start` to `stop`."""
        features, left = np.zeros(shape, FLOAT32), np.zeros(shape[:2], INT32)
        left[0, : stop - start] = np.minimum(np.arange(start, stop) - len(shown[0].prompt), 0)
        for one in shown:
            places = np.array(one.places)
            taken = (places >= start) & (places < stop)
            features[0, places[taken] - start] = one.picture.features[taken]
            left[0, places[taken] - start] = one.span.stop - places[taken]
        return {FEATURES: features, LEFT: left}

    def positions(self, shown: Sequence[Shown], start: int, count: int) -> dict[str, Array]:
        """A picture's tokens count on from its start by their row and column. The text goes on after the largest."""
        if not self.has_grid_positions:
            return {}
        places = np.arange(start, start + count)
        found = np.tile(places, (3, 1))
        for one in shown:
            number, (across, down) = places - one.places[0], one.picture.grid
            within = np.stack([0 * number, number // across, number % across]) - number
            found += np.where(number < across * down, within, max(across, down) - across * down) * (number >= 0)
        return {POSITIONS: found.astype(INT32)}


def grid_name(grid: Size) -> str:
    return f"{grid[0]}x{grid[1]}"


def shortened(text: str, placeholder: str, run: int) -> str:
    """As `Sight.texts` has it."""
    return re.sub(f"(?:{re.escape(placeholder)}){{{run}}}", lambda _: placeholder, text)


def first_difference(old: Sequence[Shown], new: Sequence[Shown]) -> int | None:
    """The first place at which two prompts do not show the same."""
    changed = [one for one, others in [(a, new) for a in old] + [(b, old) for b in new] if one not in others]
    return min((one.span.start for one in changed), default=None)
