"""Writing a package with compressed weights: all in one format, or each in the one that a size budget allows."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from mil_lower.compression.budget import LADDER, format_size_up
from mil_lower.compression.compressor import Compressed, Compressor
from mil_lower.compression.data import Model
from mil_lower.compression.schemes import SCHEMES
from mil_lower.conversion.building import build
from mil_lower.conversion.members import Member
from mil_lower.conversion.options import Options
from mil_lower.conversion.pipeline import Built, Prepared, all_graphs, chosen_precision, prepare
from mil_lower.graph.errors import InvalidError
from mil_lower.lowering.rules import choose_target
from mil_lower.package.stored_json import to_data
from mil_lower.summary import format_size, size_on_disk

_MARGIN_BYTES, _MARGIN_SHARE = 1300, 0.001  # For the record of the loss, and for ops that the choice of precision adds.
_ONE_PALETTE = (
    "Each weight has one palette, as iOS{} requires. With --target iOS18, every 16 or more channels get their own, "
    "which loses less."
)
_BLOCKS = "int4 has a scale for each block, which suits the GPU. For the Neural Engine, use palette4 or int4-channel."


def write_compressed(
    members: Sequence[Member], options: Options, folder: Path, write: Callable[[Prepared, Path], Built]
) -> Built:
    """`write` fills the empty `folder`."""
    models = [Model(m.source, m.record.workflow, m.visible_signatures, m.given.runs, m.given.tokens) for m in members]
    graphs, precision = all_graphs(members), chosen_precision(members, options)
    ios, float_bytes = choose_target(graphs, options.ios).ios, 4 if precision == "fp32" else 2

    def prepared(compressed: Compressed, options: Options = options) -> Prepared:
        record = compressed.record
        formats = {layer.format for layer in record.layers}
        has_palettes = any(scheme.palette for name, scheme in SCHEMES.items() if name in formats)
        advice = [_ONE_PALETTE.format(ios)] * (has_palettes and ios < 18) + [_BLOCKS] * ("int4" in formats)
        found = prepare(members, options, compressed.graphs)
        found.manifest.compression = to_data(replace(record, notes=[*record.notes, *advice])) if formats else None
        return found

    with tempfile.TemporaryFile() as scratch:
        globs = [*options.uncompressed, *(glob for m in members for glob in m.source.presets.uncompressed)]
        compressor = Compressor(graphs, models, globs, ios, float_bytes, scratch)
        smallest = [next(iter(LADDER))] * len(compressor.layers)
        formats = compressor.uniform(options.aim.weights) if options.aim.weights else smallest
        stand_in = compressor.stand_in(formats)
        choose_target(stand_in.graphs, options.ios)  # A refusal should come before the long wait.
        if (budget := options.aim.max_size) is None:
            return write(prepared(compressor.compress(formats)), folder)
        build(prepared(stand_in, replace(options, precision=precision.replace("auto", "fp16"))), folder)
        least = int(size_on_disk(folder) * (1 + _MARGIN_SHARE)) + _MARGIN_BYTES
        spare, tries = budget - least, 0
        while spare >= 0:
            chosen = compressor.within(spare)
            result = write(prepared(compressor.compress(chosen)), folder)
            if (size := size_on_disk(folder)) <= budget:
                return result
            # Rare: the choice of precision has kept some constants in fp32.
            least, tries = size, tries + 1
            spare = -1 if chosen == formats else max(spare - ((size - budget + _MARGIN_BYTES) << tries), 0)
    spared = " or --uncompressed" if options.uncompressed else ""
    raise InvalidError(
        f"it does not fit in {format_size(budget)}: with 4 bits for each weight, the least size is "
        f"{format_size_up(least)}. Change --max-size{spared}"
    )
