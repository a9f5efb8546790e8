"""A recording, in any form that a user has it in, as samples."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from mil_lower.answering.options import refuse_url
from mil_lower.graph.errors import InvalidError, about
from mil_lower.graph.types import FLOAT32, Array
from mil_lower.samples.audio import read_blocks, read_recording, resample
from mil_lower.workflow.audio import SAMPLE_RATES

_FORMS = "a file's path or bytes, an array of samples, or {'raw': samples, 'sampling_rate': rate}"
_PCM = {"uint8": (128, 2**7), "int8": (0, 2**7), "int16": (0, 2**15), "int32": (0, 2**31)}  # Silence, and full scale.
_LOUDEST = 16  # A mix may pass 1. Far more means integers that were cast to floats.

_log = logging.getLogger("mil_lower")


def samples_of(given: Any, rate: int) -> Array:
    """One channel at `rate` Hz. An array that comes without a rate is taken to have that one."""
    refuse_url(given)
    if isinstance(given, str | os.PathLike):
        with about(given):
            return read_recording(Path(os.path.expanduser(given)), rate)
    if isinstance(given, bytes | bytearray | memoryview):
        with about("the audio"):
            return read_recording(bytes(given), rate)
    if hasattr(given, "get_all_samples"):  # torchcodec's decoder, which the datasets library gives.
        decoded = given.get_all_samples()
        given = {"raw": decoded.data, "sampling_rate": decoded.sample_rate}
    samples, recorded_rate = with_rate(given) if isinstance(given, Mapping) else (given, rate)
    if not len(samples := resample(_one_channel(as_floats(samples)), recorded_rate, rate)):
        raise InvalidError("the audio has no samples")
    if (peak := max(samples.max(), -samples.min())) > _LOUDEST:
        _log.warning("the audio reaches %g, but floats are read as -1..1: pass int16 as it is, or scale it", peak)
    return samples


def pieces_of(given: Any, rate: int) -> Iterator[Array]:
    """The same, without holding all of a file. It may also be arrays at `rate` Hz, one after another."""
    refuse_url(given)
    if isinstance(given, str | os.PathLike):
        with about(given):
            yield from (block.mean(1) for block, _ in read_blocks(Path(os.path.expanduser(given)), rate))
    elif isinstance(given, Iterator) or (isinstance(given, list | tuple) and given and isinstance(given[0], Iterable)):
        yield from (_one_channel(piece) for piece in map(as_floats, given) if piece.size)
    else:
        yield samples_of(given, rate)


def with_rate(given: Mapping[str, Any]) -> tuple[Any, int]:
    samples, rate = given.get("array") if given.get("raw") is None else given["raw"], given.get("sampling_rate")
    if samples is None or rate is None:
        raise InvalidError("audio as a dict needs its samples as 'raw' or 'array', and their 'sampling_rate'")
    if not isinstance(rate, Real) or not SAMPLE_RATES[0] <= float(rate) <= SAMPLE_RATES[-1]:
        raise InvalidError(f"sampling_rate is {rate!r}, not a number from {SAMPLE_RATES[0]} to {SAMPLE_RATES[-1]:,}")
    if given.get("stride") is not None:
        raise InvalidError("a 'stride' in the audio is not supported: pass the whole recording, and stride_length_s")
    return samples, round(float(rate))


def as_floats(given: Any) -> Array:
    if hasattr(given, "detach"):  # A PyTorch tensor. NumPy has no bfloat16.
        given = (given.float() if given.is_floating_point() else given).detach().cpu()
    try:
        array = np.asarray(given)
    except ValueError:
        raise InvalidError("the audio's channels differ in length") from None
    if isinstance(given, bytes) or (array.dtype == np.uint8 and not hasattr(given, "dtype")):
        raise InvalidError("bytes do not say how their samples are stored: pass np.frombuffer(piece, np.int16) or so")
    if not array.ndim or array.dtype.kind not in "fiu":
        raise InvalidError(f"the audio must be {_FORMS}, not {array.dtype if array.ndim else type(given).__name__}")
    if array.dtype.kind != "f" and array.dtype.name not in _PCM:
        raise InvalidError(f"the full scale of {array.dtype} samples is not known: pass floats in -1..1, or int16")
    silence, full_scale = _PCM.get(array.dtype.name, (0, 1))
    with np.errstate(over="ignore"):
        floats: Array = (array.astype(FLOAT32) - silence) / full_scale
    if not np.isfinite(floats).all():
        raise InvalidError("the audio has samples that are NaN or infinite")
    return floats


def _one_channel(samples: Array) -> Array:
    if not samples.size:
        raise InvalidError("the audio has no samples")
    if samples.ndim > 2 or (samples.ndim == 2 and min(samples.shape) > 2):
        raise InvalidError(
            f"the audio has the shape {list(samples.shape)}, which is not one channel or two: "
            "mix its channels, or pass several recordings as a list"
        )
    return samples if samples.ndim == 1 else np.asarray(samples.mean(np.argmin(samples.shape)))
