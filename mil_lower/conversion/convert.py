"""`mil_lower.convert`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mil_lower.comparison.results import Measurement
from mil_lower.compression.budget import parse_size
from mil_lower.compression.schemes import check_compression
from mil_lower.conversion.building import build
from mil_lower.conversion.labels import read_labels
from mil_lower.conversion.members import read_members
from mil_lower.conversion.options import Options
from mil_lower.conversion.pipeline import Built, Prepared, chosen_precision, prepare
from mil_lower.converters.chunking import parse_stream
from mil_lower.graph.errors import GoalError, about
from mil_lower.package.description import read_metadata
from mil_lower.package.destination import check_destination, destination_of, staged
from mil_lower.process import tuned_for_graphs
from mil_lower.summary import Summary, summarize

_KEEP = "--keep-failed writes it all the same."
_UNCHECKED = "Not checked: --precision fp16 skips the run that the default makes. `mil-lower verify` makes it."


@tuned_for_graphs()
def convert(
    model: Any,
    package: str | os.PathLike[str],
    *,
    shapes: Mapping[str, Sequence[int | str] | str] | None = None,
    dims: Mapping[str, int | str | Sequence[int]] | None = None,
    fix: Mapping[str, Any] | None = None,
    precision: str = "auto",
    inputs: Any = None,
    min_snr: float | None = None,
    max_kl: float | None = None,
    target: str | None = None,
    attention_tile: int | None = None,
    state: Mapping[str, str] | None = None,
    stream: Mapping[str, int] | None = None,
    context: int | None = None,
    cache: str | None = None,
    weights: str | None = None,
    max_size: int | str | None = None,
    uncompressed: Sequence[str] | None = None,
    images: Mapping[str, Any] | None = None,
    labels: Sequence[str] | Mapping[Any, Any] | str | os.PathLike[str] | None = None,
    classifier: str | None = None,
    metadata: Mapping[str, str] | None = None,
    task: str | None = None,
    detector: str | Mapping[str, str] | None = None,
    io: str | None = None,
    sample_rate: int | None = None,
    part_size: int | str | None = None,
    force: bool = False,
    keep_failed: bool = False,
) -> Summary:
    """Write `model` as an .mlpackage. docs/reference.md describes each argument."""
    options = Options.of(
        shapes=shapes,
        dims=dims,
        fix=fix,
        precision=precision,
        target=target,
        attention_tile=attention_tile,
        state=state,
        stream=None if stream is None else parse_stream(stream),
        context=context,
        cache=cache,
        min_snr=min_snr,
        max_kl=max_kl,
        weights=weights,
        max_size=None if max_size is None else parse_size(max_size),
        uncompressed=[uncompressed] if isinstance(uncompressed, str) else uncompressed,
        images=images,
        labels=None if isinstance(model, Mapping) else read_labels(labels),
        classifier=classifier,
        metadata=read_metadata(metadata),
        task=task,
        detector=detector,
        io=io,
        sample_rate=sample_rate,
        part_size=None if part_size is None else parse_size(part_size),
        name=(path := Path(package)).stem,
    )
    check_compression(options.aim, options.uncompressed)
    check_destination(path, force)
    with about(model):
        members = read_members(model, options, labels, inputs)
        write: Callable[[Prepared, Path], Built] = _write_unchecked
        if chosen_precision(members, options) == "auto" or options.aim.is_stated or any(m.given.runs for m in members):
            from mil_lower.conversion.mending import Writer  # The other path starts faster without it.

            write = Writer(members)
        with staged(path, force) as folder:
            if options.aim.compresses:
                from mil_lower.conversion.compressing import write_compressed

                built = write_compressed(members, options, folder, write)
            else:
                built = write(prepare(members, options), folder)
            summary = summarize(built.package)
            summary = replace(
                summary,
                package=str(destination_of(folder, path)),
                verification=built.verification,
                measurement=built.measurement,
            )
            if built.verification is not None and not built.verification.passed and not keep_failed:
                raise GoalError(f"the package misses its goal, so it was not written. {_KEEP}\n{summary}", summary)
    return summary


def _write_unchecked(prepared: Prepared, folder: Path) -> Built:
    is_half = prepared.precision == "fp16"
    return Built(build(prepared, folder), Measurement(None, notes=[_UNCHECKED]) if is_half else None)
