"""The ways in which a package might give a model its pictures. We run the processor to see which are its own."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from mil_lower.converters.hub.framing import SAME, noise
from mil_lower.converters.hub.loading import blaming
from mil_lower.converters.hub.processor import PictureProcessor
from mil_lower.converters.hub.seeing.arranging import Arrangement, find_arrangement
from mil_lower.converters.hub.seeing.prompting import Batch, Prompter
from mil_lower.graph.errors import Error, UnsupportedError
from mil_lower.graph.types import Array
from mil_lower.workflow.picture import FILTERS, Filter, Picture, Size
from mil_lower.workflow.sight import Sight, grid_name, shortened
from mil_lower.workflow.tiling import Tiling

ENCODE, PICTURE_TOKENS = "encode", "picture_tokens"
_USUAL_TOKENS = 576
_SIZES = ((523, 331), (167, 250), (1210, 437), (90, 70), (700, 700))
_LARGE, _SMALL = (2300, 1700), (35, 33)  # They meet most limits on a picture's size.
_SIDES = (672, 448, 512, 768, 384, 336, 896, 224, 192, 112)  # Most patch sizes divide one of these.
_IN_TILES = (
    (0.6, 0.9),
    (1, 1),
    (1.3, 1.2),
    (2.2, 1.3),
    (1.1, 3.1),
    (4.4, 3.3),
    (6, 1),
    (2.9, 3),
)  # Rules differ there.
_MOST_TOKENS = 2048  # Of a picture at one of those.
_MOST_RULES = 12
_FILTERS = [name for name in FILTERS if name.upper() in Image.Resampling.__members__]
_AS_IT_IS = {"do_resize": False}


@dataclass
class View:
    sight: Sight
    framing: Picture
    size: Size  # Of the encoder's input.
    settings: dict[str, Any]  # Of that image input.
    example: Batch  # The model's inputs for one call of the encoder, with only the picture's tokens.
    key: str  # Which of them has the pixels.
    arrange: Arrangement
    trial: Image.Image  # On which to compare the package with transformers. It must differ from the example's.
    keywords: Mapping[str, Any] = field(default_factory=dict)  # For the processor, to go with it.
    note: str = ""
    dims: Mapping[str, int] = field(default_factory=dict)

    @property
    def most_tokens(self) -> int:
        """Of a picture."""
        tiling, tokens = self.sight.tiling, int(self.example["input_ids"].shape[1])
        if tiling is None or tiling.has_sheet:
            return tokens
        row_ends = math.isqrt(tokens) * bool(tiling.choices)
        return max(tokens * _tile_count(tiling, grid) + row_ends * grid[1] for grid in tiling.grids())


class Views:
    """`tokens` is the most that the user wants for a picture, and `room` the most that suit the context."""

    def __init__(self, prompter: Prompter, tokens: int | None, room: int) -> None:
        self._prompter, self._tokens, self._room = prompter, tokens, room
        self._placeholder = str(prompter.tokenizer.convert_ids_to_tokens(prompter.token))
        first = self._results(noise(_SIZES[0]))
        self._key = max(first, key=lambda name: first[name].size * (first[name].dtype.kind == "f"))

    def __iter__(self) -> Iterator[View]:
        """The most faithful is first."""
        for find in (self._framed, self._tiled, self._on_a_canvas, self._on_a_sheet, self._at_one_size):
            with suppress(Error), blaming("its processor is not of this kind"):
                yield from itertools.islice(find(), 1)

    def _results(self, image: Image.Image, **keywords: Any) -> dict[str, Array]:
        """Through the whole processor, which may have settings of its own for pictures."""
        batch = self._prompter.batch(self._prompter.marker, image, **keywords)
        return {name: np.asarray(value) for name, value in batch.items() if isinstance(value, torch.Tensor)}

    @cached_property
    def _trials(self) -> list[tuple[Image.Image, dict[str, Array]]]:
        return [(image, self._results(image)) for image in map(noise, _SIZES)]

    @cached_property
    def _counts(self) -> dict[Size, int]:
        """The tokens for pictures of some sizes."""
        counts = {image.size: self._count(results["input_ids"]) for image, results in self._trials}
        for size in (_LARGE, _SMALL):
            with suppress(Error):
                counts[size] = self._count(self._results(Image.new("RGB", size))["input_ids"])
        return counts

    @cached_property
    def _has_tiles(self) -> bool:
        shapes = {results[self._key].shape[-3:] for _, results in self._trials}
        return len(shapes) == 1 and len(shape := shapes.pop()) == 3 and shape[0] == 3

    def _tiles(self, results: Mapping[str, Array]) -> Array:
        return results[self._key].reshape(-1, *results[self._key].shape[-3:])

    @cached_property
    def _first_tile(self) -> PictureProcessor:
        def process(image: Image.Image) -> dict[str, Array]:
            return {"pixel_values": self._tiles(self._results(image))[:1]}

        process.size = getattr(self._prompter.images, "size", None)  # type: ignore[attr-defined]
        return PictureProcessor(process, None)

    def _framed(self) -> Iterator[View]:
        is_one = self._has_tiles and all(len(self._tiles(results)) == 1 for _, results in self._trials)
        if is_one and len(set(self._counts.values())) == 1:
            (framing, is_exact), (text, batch) = self._first_tile.framing(), self._prompter.expansion(noise(_SIZES[0]))
            note = "" if is_exact else "frames a picture in a way of its own. The nearest framing was recorded"
            yield replace(self._view({"": text}, batch, framing, noise(_SIZES[1], 1)), note=note)

    def _tiled(self) -> Iterator[View]:
        side = self._trials[0][1][self._key].shape[-1]
        for plain, overview in itertools.product(
            self._tilings(side) if self._has_tiles else (), ("last", "first", None)
        ):
            if filter := self._filter_for(tiling := replace(plain, overview=overview)):  # type: ignore[arg-type]
                # With more pixels, the rule `ratio` might take a larger grid of the same proportions.
                grids, step = sorted(tiling.grids(), key=lambda grid: grid == (1, 1)), math.ceil(0.75 * side)
                sizes = [(across * step, down * step) for across, down in grids]
                texts = {grid_name(tiling.grid(size)): self._prompter.expansion(noise(size))[0] for size in sizes}
                batch, framing = self._prompter.expansion(noise(sizes[0]))[1], Picture("stretch", filter)
                yield self._view(texts, batch, framing, noise(sizes[0][::-1], 1), tiling)

    def _on_a_canvas(self) -> Iterator[View]:
        side = self._trials[0][1][self._key].shape[-1]
        sizes = getattr(self._prompter.images, "image_grid_pinpoints", None) or ()
        if not (grids := [[width // side, height // side] for height, width in sizes]):
            return
        tiling = Tiling("canvas", side, overview="first", choices=grids)
        if not (filter := self._filter_for(tiling)):
            return
        grid = next(grid for grid in tiling.grids() if grid != (1, 1))
        text, batch = self._prompter.expansion(noise(size := (grid[0] * side, grid[1] * side)))
        tokens = next(n for n in range(1, side) if len(tiling.kept(size, grid, n)) == self._count(batch["input_ids"]))

        def is_whole(across: int, down: int) -> bool:
            """Some models shrink the features of a large canvas."""
            found = self._results(Image.new("RGB", size := (across * side, down * side)))["input_ids"]
            return self._count(found) == len(tiling.kept(size, (across, down), tokens))

        kept = replace(tiling, choices=[grid for grid in grids if is_whole(*grid)])
        trial, texts = noise((size[1] * 5 // 6, size[0]), 1), {"": text}
        view = self._view(texts, batch, Picture("stretch", filter), trial, kept, tokens=tokens**2 + 1)
        most = math.prod(kept.grids()[-1])
        yield (
            view
            if kept == tiling
            else replace(view, note=f"gives a large picture more than the package's {most} tiles")
        )

    def _filter_for(self, tiling: Tiling) -> Filter | None:
        """With which the tiling gives the processor's tiles."""
        if any(len(self._tiles(found)) != _tile_count(tiling, tiling.grid(x.size)) for x, found in self._trials):
            return None
        mean, std = (np.reshape(self._first_tile.image_settings()[name], (3, 1, 1)) for name in ("mean", "std"))

        def fits(filter: Filter, image: Image.Image, results: Mapping[str, Array]) -> bool:
            ours = np.array(tiling.cells(image, tiling.grid(image.size), filter)).transpose(0, 3, 1, 2)
            theirs = 255 * (self._tiles(results) * std + mean)
            return ours.shape == theirs.shape and bool(np.abs(ours - theirs).mean() <= SAME)

        filters = sorted(_FILTERS, key=lambda name: name != self._filter)
        found = next((name for name in filters if all(fits(name, *trial) for trial in self._trials)), None)
        more = (noise((int(across * tiling.cell), int(down * tiling.cell))) for across, down in _IN_TILES)
        return found if found and all(fits(found, image, self._results(image)) for image in more) else None

    def _tilings(self, side: int) -> Iterator[Tiling]:
        """The processor's settings only suggest what to try."""
        yield from (Tiling("cover", side, length) for length in self._numbers if length > side and not length % side)
        counts = [1, *(count for count in self._numbers if count <= 64)]
        yield from (Tiling("ratio", side, most, least) for least in counts for most in counts if least < most)

    def _on_a_sheet(self) -> Iterator[View]:
        """Cells of several sizes may explain the numbers of tokens."""
        cells = sorted({n * merge for n in self._numbers for merge in (1, 2, 3, 4) if 4 <= n <= 64})
        rules = [min(self._sheet_rules(cell), key=self._miss) for cell in cells]
        for rule in sorted(rules, key=self._miss)[:_MOST_RULES]:
            with suppress(Error):
                yield self._sheet_view(rule)

    def _sheet_rules(self, cell: int) -> Iterator[Tiling]:
        factors = (1, 2, cell * cell // 2, 2 * cell * cell)
        areas = sorted({1, *(n * factor // 2 for n in self._numbers for factor in factors if n > 3)})
        for most in (area for area in areas if area >= 4 * cell * cell):
            yield from (Tiling("area", cell, most, least) for least in areas if least <= most)
            yield Tiling("full", cell, most)
        yield from (Tiling("longest", cell, length) for length in self._numbers if length > cell)

    def _miss(self, tiling: Tiling) -> float:
        """A few large misses count for little, since a processor may split a large picture."""
        return sum(min(abs(math.prod(tiling.grid(size)) / count - 1), 0.4) for size, count in self._counts.items())

    def _sheet_view(self, own: Tiling) -> View:
        cell, is_side = own.cell, own.rule == "longest"
        limit = math.ceil(own.most / cell) ** 2 if is_side else own.most // cell**2
        tokens = self._tokens or (limit if own.rule == "full" else min(limit, _USUAL_TOKENS))
        most = own.most if tokens == limit else math.isqrt(tokens) * cell if is_side else tokens * cell**2
        tiling = replace(own, most=most, least=min(own.least, most))
        # Scaling a small picture up rounds both sides up, which may pass the limit.
        slots = max(tokens, *(math.prod(tiling.grid((n, 12))) for n in range(3, 48)))
        down = min(range(math.isqrt(slots), math.isqrt(slots) // 2, -1), key=lambda n: -slots % n)
        size = (math.ceil(slots / down) * cell, down * cell)
        keywords = self._keywords_for(size, cell)
        found = find_arrangement(lambda image: self._results(image, **keywords)[self._key], size)
        text, batch = self._prompter.expansion(noise(size), **keywords)
        if found is None or found[0].padding is not None:
            raise UnsupportedError("it does more than cut a picture into cells")
        first, *between, last = re.split(f"(?:{re.escape(self._placeholder)})+", text)
        trial, framing = noise((5 * cell, 7 * cell), 1), Picture("stretch", self._filter)
        for _ in range(3):  # Until it is of a size that the rule keeps.
            trial = tiling.resized(trial, tiling.grid(trial.size, slots), framing.filter)
        view = self._view({"": first + self._placeholder + last}, batch, framing, trial, tiling, (*found, size))
        photo, results = self._trials[1]
        ours = self._results(own.resized(photo, own.grid(photo.size), framing.filter), **keywords)[self._key]
        is_exact = not self._miss(own) and ours.shape == results[self._key].shape
        is_exact = is_exact and np.abs(ours - results[self._key]).mean() * 255 * min(view.settings["std"]) <= SAME
        notes = [] if is_exact else ["sizes a picture in a way of its own. The nearest rule was recorded"]
        if tokens < limit:
            notes.append(f"gives a large picture more than the package's {tokens} tokens (--dim {PICTURE_TOKENS}=N)")
        sight = replace(view.sight, row_end=between[0] if between else "")
        return replace(view, sight=sight, keywords=keywords, note=", and ".join(notes), dims={PICTURE_TOKENS: tokens})

    def _keywords_for(self, size: Size, cell: int) -> Mapping[str, Any]:
        """With which the processor gives each cell of such a picture a token."""
        for keywords in (_AS_IT_IS, {}):
            with suppress(Error):
                if self._count(self._results(noise(size), **keywords)["input_ids"]) * cell**2 == math.prod(size):
                    return keywords
        raise UnsupportedError("it has other tokens than those of its cells")

    def _at_one_size(self) -> Iterator[View]:
        """For any other processor: a size that it takes as it is. One that leaves room in the context comes first."""
        tile = self._trials[0][1][self._key].shape[-1]
        sides = dict.fromkeys([*_SIDES, tile, *(n for n in self._numbers if 32 <= n <= 1024)])
        limits = [self._tokens] if self._tokens else sorted({min(self._room, _MOST_TOKENS), _MOST_TOKENS})
        for most, side in itertools.product(limits, sides):
            with suppress(Error):
                text, batch = self._prompter.expansion(noise(size := (side, side)))
                if (tokens := self._count(batch["input_ids"])) > most:
                    continue
                if found := find_arrangement(lambda image: self._results(image)[self._key], size):
                    framing, trial = Picture("pad", self._filter), noise(size, 1)
                    view = self._view({"": text}, batch, framing, trial, None, (*found, size))
                    note = f"cuts up a picture in a way of its own. The package pads each to {side}x{side} pixels first"
                    yield replace(view, note=f"{note}, so its answers may differ", dims={PICTURE_TOKENS: tokens})

    def _view(
        self,
        texts: Mapping[str, str],
        batch: Batch,
        framing: Picture,
        trial: Image.Image,
        tiling: Tiling | None = None,
        arranged: tuple[Arrangement, dict[str, Any], Size] | None = None,
        tokens: int | None = None,
    ) -> View:
        """Unless `batch` is `arranged`, it has tiles. Each gives its share of the tokens, or else so many."""
        leading, token = () if arranged else batch[self._key].shape[:-3], self._prompter.token
        tokens = tokens or self._count(batch["input_ids"]) // math.prod(leading)
        places, example = (batch["input_ids"][0] == token).nonzero()[:tokens, 0], {}
        for name, value in ((name, value) for name, value in batch.items() if name != "token_type_ids"):  # For masks.
            shape = getattr(value, "shape", ())
            if shape[:2] == batch["input_ids"].shape and name != self._key:
                value = value[:, places]
            elif leading and shape[: len(leading)] == leading:
                value = value[(slice(1),) * len(leading)]
            example[name] = value
        shape = tuple(example[self._key].shape)
        arrange, settings, size = arranged or (Arrangement(shape), self._first_tile.image_settings(), shape[:-3:-1])
        runs = re.findall(f"(?:{re.escape(self._placeholder)})+", "\0".join(texts.values()))
        lengths, varies = [len(text) // len(self._placeholder) for text in runs], tiling and "" in texts
        run = math.gcd(0 if varies else tokens, *lengths)
        short = {grid: shortened(text, self._placeholder, run) for grid, text in texts.items()}
        sight = Sight(ENCODE, self._prompter.marker, self._placeholder, token, short, None if varies else run, tiling)
        sight = replace(sight, ending=self._prompter.ending, usual_prompt=self._prompter.usual_prompt)
        return View(sight, framing, (size[0], size[1]), settings, example, self._key, arrange, trial)

    def _count(self, ids: Any) -> int:
        return max(int((ids == self._prompter.token).sum()), 1)

    @cached_property
    def _numbers(self) -> list[int]:
        with blaming("transformers cannot tell its image processor's settings"):
            settings = self._prompter.images.to_dict()
        values = [
            one for value in settings.values() for one in (value.values() if isinstance(value, dict) else [value])
        ]
        return sorted({value for value in values if type(value) is int and value > 0})

    @property
    def _filter(self) -> Filter:
        number = getattr(self._prompter.images, "resample", None)
        return next((name for name in _FILTERS if Image.Resampling[name.upper()] == number), "bicubic")


def _tile_count(tiling: Tiling, grid: Size) -> int:
    return math.prod(grid) + (tiling.overview is not None and (grid != (1, 1) or bool(tiling.choices)))
