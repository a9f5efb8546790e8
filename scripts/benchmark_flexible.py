#!/usr/bin/env python3
"""Time the conversion of one Swin block with a flexible height and width, beside that with fixed ones.

Each run is a fresh process. Its clock starts after a small module has been converted, which loads the libraries.
"""

from __future__ import annotations

import argparse
import gc
import itertools
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import mil_lower

WIDTH, HEADS, WINDOW, SHIFT, SIZE = 32, 4, 7, 3, 28
FLEXIBLE: dict[str, Any] = {"shapes": {"x": (1, "h", "w", WIDTH)}, "dims": {"h": "14..56", "w": "14..56"}}


def windows(x: Tensor) -> Tensor:
    batch, height, width, channels = x.shape
    x = x.view(batch, height // WINDOW, WINDOW, width // WINDOW, WINDOW, channels)
    return x.permute(0, 1, 3, 2, 4, 5).reshape(-1, WINDOW**2, channels)


class SwinBlock(nn.Module):
    """Attention in shifted windows. With `branches` it crops only if it has padded, which makes three paths."""

    def __init__(self, branches: bool) -> None:
        super().__init__()
        self.branches = branches
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.bias = nn.Parameter(torch.randn(HEADS, WINDOW**2, WINDOW**2))
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, height, width, _ = x.shape
        below, right = (WINDOW - height % WINDOW) % WINDOW, (WINDOW - width % WINDOW) % WINDOW
        y = functional.pad(self.norm(x), (0, 0, 0, right, 0, below))
        rows, columns = y.shape[1:3]
        regions = y.new_zeros(1, rows, columns, 1)
        bands = slice(0, -WINDOW), slice(-WINDOW, -SHIFT), slice(-SHIFT, None)
        for number, (down, across) in enumerate(itertools.product(bands, bands)):
            regions[:, down, across] = number
        y = self.attend(windows(y.roll((-SHIFT, -SHIFT), (1, 2))), windows(regions)[..., 0])
        y = y.view(batch, rows // WINDOW, columns // WINDOW, WINDOW, WINDOW, WIDTH).permute(0, 1, 3, 2, 4, 5)
        y = y.reshape(batch, rows, columns, WIDTH).roll((SHIFT, SHIFT), (1, 2))
        if not self.branches or right > 0 or below > 0:
            y = y[:, :height, :width].contiguous()
        x = x + y
        return x + self.mlp(x)

    def attend(self, x: Tensor, regions: Tensor) -> Tensor:
        count, places, _ = x.shape
        q, k, v = self.qkv(x).reshape(count, places, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        mask = regions[:, None] - regions[:, :, None]
        mask = mask.masked_fill(mask != 0, -100.0).masked_fill(mask == 0, 0.0)
        scores = (q * (WIDTH // HEADS) ** -0.5) @ k.transpose(-2, -1) + self.bias
        scores = scores.view(count // mask.shape[0], -1, HEADS, places, places) + mask[None, :, None]
        weights = scores.view(-1, HEADS, places, places).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).reshape(count, places, WIDTH))


class Small(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(1, 2).softmax(-1)


def seconds(form: str, kind: str) -> float:
    torch.manual_seed(0)
    block, x = SwinBlock(form == "branching"), torch.randn(1, SIZE, SIZE, WIDTH)
    with tempfile.TemporaryDirectory() as folder:
        mil_lower.convert(Small(), f"{folder}/small.mlpackage", inputs=x, **FLEXIBLE)
        gc.collect()  # Or else the objects of those libraries are swept during one run and not another.
        start = time.process_time()
        mil_lower.convert(block, f"{folder}/block.mlpackage", inputs=x, **(FLEXIBLE if kind == "flexible" else {}))
        return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--once", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        print(seconds(*options.once))
        return
    print("| block | fixed, CPU seconds | flexible | ratio |\n|---|---|---|---|")
    for form in ("plain", "branching"):
        commands = [[sys.executable, __file__, "--once", form, kind] for kind in ("fixed", "flexible")]
        runs = [[float(subprocess.check_output(command)) for command in commands] for _ in range(options.runs)]
        fixed, flexible = map(min, zip(*runs, strict=True))  # Other work on the machine only adds time.
        print(f"| {form} | {fixed:.2f} | {flexible:.2f} | {flexible / fixed:.1f} |", flush=True)


if __name__ == "__main__":
    main()
