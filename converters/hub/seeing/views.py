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

from mil_lower.converters.hub.loading import blaming
from mil_lower.converters.hub.processor import PictureProcessor
from mil_lower.converters.hub.seeing.arranging import Arrangement, find_arrangement
from mil_lower.converters.hub.seeing.prompting import Batch, Prompter, noise
from mil_lower.graph.errors import Error
from mil_lower.graph.types import Array
from mil_lower.workflow.picture import FILTERS, Picture, Size
from mil_lower.workflow.sight import Sight, grid_name, shortened
from mil_lower.workflow.tiling import Tiling

ENCODE, PICTURE_TOKENS = "encode", "picture_tokens"
_USUAL_TOKENS = 576
_SIZES = ((523, 331), (167, 250), (1210, 437), (90, 70), (700, 700))
_SIDES = (672, 448, 512, 768, 384, 336, 896, 224)  # Most patch sizes divide one of these.
_MOST_TOKENS = 2048  # Of a picture at one of those.
_SAME = 0.5  # A mean difference in levels. torchvision's filters round a little differently from Pillow's.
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
    trial: Image.Image  # A picture on which to compare the package with transformers.
    keywords: Mapping[str, Any] = field(default_factory=dict)  # For the processor, to go with it.
    note: str = ""
    dims: Mapping[str, int] = field(default_factory=dict)

    @property
    def most_tokens(self) -> int:
        """Of a picture."""
        tiling, tokens = self.sight.tiling, int(self.example["input_ids"].shape[1])
        return tokens * (1 if tiling is None or self.sight.has_sheet else math.prod(tiling.grids()[-1]) + 1)


class Views:
    """`tokens` is the most that the user wants for a picture that is read at its own size."""

    def __init__(self, prompter: Prompter, tokens: int | None) -> None:
        self._prompter, self._tokens = prompter, tokens
        self._placeholder = str(prompter.tokenizer.convert_ids_to_tokens(prompter.token))
        first = self._results(noise(_SIZES[0]))
        self._key = max(first, key=lambda name: first[name].size * (first[name].dtype.kind == "f"))

    def __iter__(self) -> Iterator[View]:
        """The most faithful is first."""
        shapes = {results[self._key].shape for _, results in self._trials}
        sides = {shape[-3:] for shape in shapes}
        for find in (self._framed, self._tiled) if len(sides) == 1 and min(sides)[:1] == (3,) else (self._on_a_sheet,):
            with suppress(Error):
                yield from find()
        yield from itertools.islice(self._at_one_size(), 1)

    def _results(self, image: Image.Image, **keywords: Any) -> dict[str, Array]:
        """Through the whole processor, which may have settings of its own for pictures."""
        batch = self._prompter.batch(self._prompter.marker, image, **keywords)
        return {name: np.asarray(value) for name, value in batch.items() if isinstance(value, torch.Tensor)}

    @cached_property
    def _trials(self) -> list[tuple[Image.Image, dict[str, Array]]]:
        return [(image, self._results(image)) for image in map(noise, _SIZES)]

    def _tiles(self, results: Mapping[str, Array]) -> Array:
        return results[self._key].reshape(-1, *results[self._key].shape[-3:])

    @cached_property
    def _first_tile(self) -> PictureProcessor:
        def process(image: Image.Image) -> dict[str, Array]:
            return {"pixel_values": self._tiles(self._results(image))[:1]}

        process.size = getattr(self._prompter.images, "size", None)  # type: ignore[attr-defined]
        return PictureProcessor(process, None)

    def _framed(self) -> Iterator[View]:
        if all(len(self._tiles(results)) == 1 for _, results in self._trials):
            (framing, is_exact), image = self._first_tile.framing(), self._trials[0][0]
            text, batch = self._prompter.expansion(image)
            note = "" if is_exact else "frames a picture in a way of its own. The nearest framing was recorded"
            yield replace(self._view({"": text}, batch, framing, image), note=note)

    def _tiled(self) -> Iterator[View]:
        side, settings = self._tiles(self._trials[0][1]).shape[-1], self._first_tile.image_settings()
        mean, std = (np.reshape(settings[name], (3, 1, 1)) for name in ("mean", "std"))

        def fits(tiling: Tiling, filter: Any, trials: slice) -> bool:
            for image, results in self._trials[trials]:
                ours = np.array(tiling.cells(image, tiling.grid(image.size), filter)).transpose(0, 3, 1, 2)
                theirs = 255 * (self._tiles(results) * std + mean)
                if ours.shape != theirs.shape or np.abs(ours - theirs).mean() > _SAME:
                    return False
            return True

        counts = [len(self._tiles(results)) for _, results in self._trials]
        for plain, overview in itertools.product(self._tilings(side), ("last", "first", None)):
            tiling = replace(plain, overview=overview)  # type: ignore[arg-type]
            if counts == [_tile_count(tiling, tiling.grid(size)) for size in _SIZES]:
                filters = sorted(FILTERS, key=lambda name: name != self._filter)
                if filter := next((name for name in filters if fits(tiling, name, slice(None))), None):
                    grids = sorted(tiling.grids(), key=lambda grid: grid == (1, 1))
                    images = [noise((across * side, down * side)) for across, down in grids]
                    texts = dict(
                        zip(map(grid_name, grids), (self._prompter.expansion(x)[0] for x in images), strict=True)
                    )
                    batch = self._prompter.expansion(images[0])[1]
                    yield self._view(texts, batch, Picture("stretch", filter), images[0], tiling)
                    return

    def _tilings(self, side: int) -> Iterator[Tiling]:
        """The processor's settings only suggest what to try."""
        yield from (Tiling("cover", side, length) for length in self._numbers if length > side and not length % side)
        counts = [1, *(count for count in self._numbers if count <= 64)]
        yield from (Tiling("ratio", side, most, least) for least in counts for most in counts if least < most)

    def _on_a_sheet(self) -> Iterator[View]:
        grids = [results.get("image_grid_thw", np.zeros((1, 3)))[0] for _, results in self._trials]
        if not (patch := getattr(self._prompter.images, "patch_size", None)) or not np.all(grids):
            return
        merge = max(math.isqrt(int(grids[0].prod()) // self._count(self._trials[0][1]["input_ids"])), 1)
        cell, wanted = patch * merge, [(int(grid[2]) // merge, int(grid[1]) // merge) for grid in grids]
        areas = sorted({1, *(n * factor // 2 for n in self._numbers for factor in (1, 2, 2 * cell * cell) if n > 1)})
        tilings = [Tiling("area", cell, most, least) for most in areas[::-1] for least in areas if least <= most]
        tiling = max(
            tilings, key=lambda one: sum(one.grid(size) == grid for size, grid in zip(_SIZES, wanted, strict=True))
        )
        is_exact = list(map(tiling.grid, _SIZES)) == wanted
        own = tiling.most // cell**2
        tokens = self._tokens or min(own, _USUAL_TOKENS)
        most = tiling.most if tokens == own else tokens * cell**2
        tiling = replace(tiling, most=most, least=min(tiling.least, most))
        # Scaling a small picture up rounds both sides up, which may pass the limit.
        slots = max(tokens, *(math.prod(tiling.grid((n, 12))) for n in range(3, 48)))
        across = math.isqrt(slots - 1) + 1
        size = (across * cell, math.ceil(slots / across) * cell)
        found = find_arrangement(lambda image: self._results(image, **_AS_IT_IS)[self._key], size)
        text, batch = self._prompter.expansion(noise(size), **_AS_IT_IS)
        if found is None or (count := self._count(batch["input_ids"])) * cell**2 != math.prod(size):
            return
        if self._placeholder * count in text:
            grid = tiling.grid((7 * cell, 5 * cell), count)
            trial, framing = noise((grid[0] * cell, grid[1] * cell)), Picture("stretch", self._filter)
            view = self._view({"": text}, batch, framing, trial, tiling, (*found, size))
            notes = [] if is_exact else ["sizes a picture in a way of its own. The nearest rule was recorded"]
            if tokens < own:
                notes.append(
                    f"gives a large picture more than the package's {tokens} tokens (--dim {PICTURE_TOKENS}=N)"
                )
            yield replace(view, keywords=_AS_IT_IS, note=", and ".join(notes), dims={PICTURE_TOKENS: tokens})

    def _at_one_size(self) -> Iterator[View]:
        """For any other processor: a size that it takes as it is."""
        tile = self._trials[0][1][self._key].shape[-1]
        for side in dict.fromkeys([*_SIDES, tile, *(n for n in self._numbers if 32 <= n <= 1024)]):
            with suppress(Error):
                text, batch = self._prompter.expansion(image := noise(size := (side, side)))
                if self._count(batch["input_ids"]) > (self._tokens or _MOST_TOKENS):
                    continue
                if found := find_arrangement(lambda image: self._results(image)[self._key], size):
                    view = self._view({"": text}, batch, Picture("pad", self._filter), image, None, (*found, size))
                    note = f"cuts up a picture in a way of its own. The package pads each to {side}x{side} pixels first"
                    yield replace(view, note=f"{note}, so its answers may differ")

    def _view(
        self,
        texts: Mapping[str, str],
        batch: Batch,
        framing: Picture,
        trial: Image.Image,
        tiling: Tiling | None = None,
        arranged: tuple[Arrangement, dict[str, Any], Size] | None = None,
    ) -> View:
        """`batch` is for the picture of the first text. Unless it is `arranged`, it has tiles."""
        leading, token = () if arranged else batch[self._key].shape[:-3], self._prompter.token
        tokens = self._count(batch["input_ids"]) // math.prod(leading)
        places, example = (batch["input_ids"][0] == token).nonzero()[:tokens, 0], {}
        for name, value in ((name, value) for name, value in batch.items() if name != "token_type_ids"):  # For masks.
            shape = getattr(value, "shape", ())
            if shape[:2] == batch["input_ids"].shape:
                value = value[:, places]
            elif leading and shape[: len(leading)] == leading:
                value = value[(slice(1),) * len(leading)]
            example[name] = value
        shape = tuple(example[self._key].shape)
        arrange, settings, size = arranged or (Arrangement(shape), self._first_tile.image_settings(), shape[:-3:-1])
        runs = re.findall(f"(?:{re.escape(self._placeholder)})+", "\0".join(texts.values()))
        run = math.gcd(tokens, *(len(text) // len(self._placeholder) for text in runs))
        short = {grid: shortened(text, self._placeholder, run) for grid, text in texts.items()}
        sight = Sight(ENCODE, self._prompter.marker, self._placeholder, token, short, run, tiling)
        sight = replace(sight, run=None) if sight.has_sheet else sight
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
    def _filter(self) -> Any:
        number = getattr(self._prompter.images, "resample", None)
        return next((name for name in FILTERS if Image.Resampling[name.upper()] == number), "bicubic")


def _tile_count(tiling: Tiling, grid: Size) -> int:
    return math.prod(grid) + (tiling.overview is not None and grid != (1, 1))
