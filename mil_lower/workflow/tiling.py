"""A picture as a grid of square cells, for a model that keeps its detail or its proportions."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Literal

from PIL import Image

from mil_lower.workflow.picture import Filter, Size


@dataclass(frozen=True)
class Tiling:
    """The picture is stretched to a whole number of cells, across and down. The rule chooses that grid.

    | rule  | the grid                                                          | `least` and `most` count |
    | cover | covers the picture, once its longer side is scaled to `most`      | pixels of a side         |
    | ratio | has the nearest proportions, and among equals the fitting size    | cells                    |
    | area  | is nearest to the picture's own size, within limits               | pixels of the area       |

    By the first two rules a cell is a tile, which is encoded by itself. By the third it is one token, and all are
    encoded together, on a sheet that has them in reading order.
    """

    rule: Literal["cover", "ratio", "area"]
    cell: int  # In pixels.
    most: int
    least: int = 1
    overview: Literal["first", "last"] | None = None  # Beside several tiles, one more that shows the whole picture.

    def __post_init__(self) -> None:
        if self.cell < 1 or not 0 < self.least <= self.most:
            raise ValueError(self)

    def grid(self, picture: Size, slots: int | None = None) -> Size:
        """`slots` is how many cells the sheet has."""
        if self.rule == "cover":
            long, short = sorted(self._scaled(picture), reverse=True)
            along = math.ceil(long / self.cell)
            length = (
                along * self.cell / (long / short) if picture[0] >= picture[1] else along * self.cell * (short / long)
            )
            other = max(math.ceil(int(length) / self.cell), 1)
            return (along, other) if picture[0] >= picture[1] else (other, along)
        if self.rule == "ratio":
            return self._nearest_ratio(picture)
        across, down = self._nearest_area(picture)
        while slots and across * down > slots:  # Only a very thin picture has more.
            across, down = (across - 1, down) if across > down else (across, down - 1)
        return across, down

    def grids(self) -> list[Size]:
        """All those of tiles, with the fewest first."""
        if self.rule == "cover":
            along = math.ceil(self.most / self.cell)
            return list(dict.fromkeys(grid for n in range(1, along + 1) for grid in ((along, n), (n, along))))
        pairs = itertools.product(range(1, self.most + 1), repeat=2)
        return sorted(((a, b) for a, b in pairs if self.least <= a * b <= self.most), key=math.prod)

    def resized(self, image: Image.Image, grid: Size, filter: Filter) -> Image.Image:
        steps = [self._scaled(image.size)] if self.rule == "cover" else []
        for size in (*steps, (grid[0] * self.cell, grid[1] * self.cell)):
            image = image.resize(size, Image.Resampling[filter.upper()])
        return image

    def cells(self, image: Image.Image, grid: Size, filter: Filter) -> list[Image.Image]:
        whole, side = self.resized(image, grid, filter), self.cell
        corners = itertools.product(range(0, whole.height, side), range(0, whole.width, side))
        found = [whole.crop((left, top, left + side, top + side)) for top, left in corners]
        if self.overview and len(found) > 1:
            small = (whole if self.rule == "cover" else image).resize((side, side), Image.Resampling[filter.upper()])
            found.insert(0 if self.overview == "first" else len(found), small)
        return found

    def __str__(self) -> str:
        """What an app should do to a picture."""
        how = "lay them on the input in reading order" if self.rule == "area" else "encode each"
        return f"cut a picture into squares of {self.cell} pixels and {how}, as `pipeline` and the Swift do"

    def _scaled(self, picture: Size) -> Size:
        """The shorter side is rounded up to an even number."""
        ratio = picture[0] / picture[1]
        short = int(self.most / ratio if ratio >= 1 else self.most * ratio)
        return (self.most, max(short + short % 2, 1))[:: 1 if ratio >= 1 else -1]  # type: ignore[return-value]

    def _nearest_ratio(self, picture: Size) -> Size:
        misses = {grid: abs(picture[0] / picture[1] - grid[0] / grid[1]) for grid in self.grids()}
        least = min(misses.values())
        first, *equals = (grid for grid, miss in misses.items() if miss == least)
        return [first, *(grid for grid in equals if 2 * math.prod(picture) > math.prod(grid) * self.cell**2)][-1]

    def _nearest_area(self, picture: Size) -> Size:
        cell, area = self.cell, math.prod(picture)
        across, down = (round(side / cell) for side in picture)
        if across * down * cell**2 > self.most:
            across, down = (math.floor(side / math.sqrt(area / self.most) / cell) for side in picture)
        elif across * down * cell**2 < self.least:
            across, down = (math.ceil(side * math.sqrt(self.least / area) / cell) for side in picture)
        return max(across, 1), max(down, 1)
