"""A picture as a grid of square cells, for a model that keeps its detail or its proportions."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import Literal

from PIL import Image

from mil_lower.workflow.picture import Filter, Size


@dataclass(frozen=True)
class Tiling:
    """The picture is stretched to a whole number of cells, across and down. The rule chooses that grid.

    | rule    | the grid                                                        | `least` and `most` count |
    | cover   | covers the picture, once its longer side is scaled to `most`    | pixels of a side         |
    | ratio   | has the nearest proportions, and among equals the fitting size  | cells                    |
    | canvas  | is the smallest of `choices` that keeps most of the pixels      |                          |
    | area    | is nearest to the picture's own size, within limits             | pixels of the area       |
    | full    | lies within the picture, once its area is scaled to `most`      | pixels of the area       |
    | longest | covers the picture, once its longer side is at most `most`      | pixels of a side         |

    By the first three rules a cell is a tile, which is encoded by itself. By the others it is one token, and all are
    encoded together, on a sheet that has them in reading order. On a canvas, the picture is padded and not stretched.
    """

    rule: Literal["cover", "ratio", "canvas", "area", "full", "longest"]
    cell: int  # In pixels.
    most: int = 1
    least: int = 1
    overview: Literal["first", "last"] | None = None  # Beside several tiles, one more that shows the whole picture.
    choices: list[list[int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.cell < 1 or not 0 < self.least <= self.most or bool(self.choices) != (self.rule == "canvas"):
            raise ValueError(self)
        if any(len(grid) != 2 or min(grid) < 1 for grid in self.choices):
            raise ValueError(self)

    @property
    def has_sheet(self) -> bool:
        return self.rule in ("area", "full", "longest")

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
        if self.rule == "canvas":
            return min(self.grids(), key=lambda grid: (-self._kept_pixels(picture, grid), math.prod(grid)))
        across, down = (max(count, 1) for count in self._tokens(picture))
        while slots and across * down > slots:  # Only a very thin picture has more.
            across, down = (across - 1, down) if across > down else (across, down - 1)
        return across, down

    def grids(self) -> list[Size]:
        """All those of tiles, with the fewest first."""
        if self.choices:
            return sorted(((across, down) for across, down in self.choices), key=math.prod)
        if self.rule == "cover":
            along = math.ceil(self.most / self.cell)
            return list(dict.fromkeys(grid for n in range(1, along + 1) for grid in ((along, n), (n, along))))
        pairs = itertools.product(range(1, self.most + 1), repeat=2)
        return sorted(((a, b) for a, b in pairs if self.least <= a * b <= self.most), key=math.prod)

    def resized(self, image: Image.Image, grid: Size, filter: Filter) -> Image.Image:
        size, resampling = (grid[0] * self.cell, grid[1] * self.cell), Image.Resampling[filter.upper()]
        if self.rule == "cover":
            image = image.resize(self._scaled(image.size), resampling)
        if self.rule != "canvas":
            return image.resize(size, resampling)
        scale, canvas = min(size[0] / image.width, size[1] / image.height), Image.new(image.mode, size)
        width, height = (min(math.ceil(side * scale), most) for side, most in zip(image.size, size, strict=True))
        canvas.paste(image.resize((width, height), resampling), ((size[0] - width) // 2, (size[1] - height) // 2))
        return canvas

    def kept(self, picture: Size, grid: Size, side: int) -> list[int]:
        """Which of a canvas's vectors a prompt has. Each tile gives `side` by `side`, and one that ends a row.

        The overview's come first. Then come the rows of the whole canvas, without its padding.
        """
        (width, height), columns, rows, each = picture, grid[0] * side, grid[1] * side, side * side + 1
        is_wide, found = width / height > columns / rows, list(range(each - 1))
        top = (rows - int(round(height * (columns / width), 7))) // 2 if is_wide else 0
        left = 0 if is_wide else (columns - int(round(width * (rows / height), 7))) // 2
        for y in range(top, rows - top):
            first = (1 + y // side * grid[0]) * each + y % side * side
            found += [*(first + x // side * each + x % side for x in range(left, columns - left)), each - 1]
        return found

    def cells(self, image: Image.Image, grid: Size, filter: Filter) -> list[Image.Image]:
        whole, side = self.resized(image, grid, filter), self.cell
        corners = itertools.product(range(0, whole.height, side), range(0, whole.width, side))
        found = [whole.crop((left, top, left + side, top + side)) for top, left in corners]
        if self.overview and (len(found) > 1 or self.choices):
            small = (whole if self.rule == "cover" else image).resize((side, side), Image.Resampling[filter.upper()])
            found.insert(0 if self.overview == "first" else len(found), small)
        return found

    def __str__(self) -> str:
        """What an app should do to a picture."""
        how = "lay them on the input in reading order" if self.has_sheet else "encode each"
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

    def _kept_pixels(self, picture: Size, grid: Size) -> int:
        scale = min(count * self.cell / side for count, side in zip(grid, picture, strict=True))
        return min(math.prod(int(side * scale) for side in picture), math.prod(picture))

    def _tokens(self, picture: Size) -> list[int]:
        """Each rule computes in the order of transformers' own, since that decides how a whole number is rounded."""
        cell, area = self.cell, math.prod(picture)
        if self.rule == "longest":
            return [math.ceil(math.floor(side / max(max(picture) / self.most, 1)) / cell) for side in picture]
        if self.rule == "full":
            return [math.floor(math.sqrt(self.most / area) * side / cell) for side in picture]
        nearest = [round(side / cell) for side in picture]
        if math.prod(nearest) * cell**2 > self.most:
            return [math.floor(side / math.sqrt(area / self.most) / cell) for side in picture]
        if math.prod(nearest) * cell**2 < self.least:
            return [math.ceil(side * math.sqrt(self.least / area) / cell) for side in picture]
        return nearest
