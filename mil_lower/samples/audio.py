"""Audio files as arrays of the shape that an input takes. Each change made to fit is logged."""

from __future__ import annotations

import io
import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mil_lower.graph import dims
from mil_lower.graph.dims import Dim, Symbol
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.feeds import describe
from mil_lower.graph.types import FLOAT32, Array, Type

AUDIO_SUFFIXES = (".wav", ".flac", ".m4a", ".aac", ".mp3", ".ogg", ".opus", ".aif", ".aiff", ".aifc", ".caf")
# FFmpeg also knows playlists, which would make it open other files.
_AUDIO_FORMATS = {"format_whitelist": "wav,w64,flac,mov,aac,mp3,ogg,aiff,caf"}
_MOST_CHANNELS = 8
_FILTER_REACH = 1024  # Samples to read beyond a cut, so that resampling does not fade the end.

_log = logging.getLogger("mil_lower")


def time_axis(type: Type) -> int | None:
    """The axis that holds the samples, if the type can be a waveform: every other is 1, but for a few channels."""
    if type.dtype.kind != "f" or not type.shape:
        return None
    ranges = [dims.bounds(size) for size in type.shape]
    axis = max(range(len(ranges)), key=lambda index: (ranges[index][1], index))
    channels = [low for index, (low, _) in enumerate(ranges) if index != axis and low > 1]
    fits = ranges[axis][1] > _MOST_CHANNELS and len(channels) <= 1 and sum(channels) <= _MOST_CHANNELS
    return axis if fits else None


def channels_of(type: Type, axis: int) -> int | None:
    """For a type whose other axes are fixed, its channels, if it can be a waveform along that axis."""
    count = math.prod(size for index, size in enumerate(type.shape) if index != axis)
    return count if type.dtype.kind == "f" and count <= _MOST_CHANNELS else None


def _packets(source: Path | bytes) -> Iterator[tuple[Array, int]]:
    """Float32 [frames, channels] and their rate, as they are decoded."""
    import av

    damaged, is_empty, to_floats = 0, True, av.AudioResampler(format="flt")
    try:
        stream = source.open("rb") if isinstance(source, Path) else io.BytesIO(source)
        with stream, av.open(stream, "r", options=_AUDIO_FORMATS, metadata_errors="ignore") as file:
            track = file.streams.audio[0]
            if track.codec_context.name == "alac":  # It has no padding, but in a CAF file FFmpeg would trim its end.
                track.codec_context.options = {"flags2": "+skip_manual"}
            for packet in file.demux(track):
                try:
                    decoded = packet.decode()
                except av.InvalidDataError:  # Often a tag among an MP3's frames.
                    damaged += 1
                    continue
                for frame in (floats for raw in decoded for floats in to_floats.resample(raw)):
                    if not np.isfinite(block := frame.to_ndarray().reshape(frame.samples, -1)).all():
                        raise InvalidError("it holds samples that are NaN or infinite")
                    is_empty = False
                    yield block, frame.sample_rate
    except InvalidError:
        raise
    except (av.FFmpegError, IndexError, ValueError, OSError):
        raise InvalidError("it is not WAV, FLAC, M4A, AAC, MP3, Ogg, AIFF or CAF audio, or it is damaged") from None
    finally:
        if damaged and not is_empty:
            name = source if isinstance(source, Path) else "the audio"
            _log.warning("%s: %d of its packets could not be decoded, and were skipped", name, damaged)
    if is_empty:
        raise InvalidError("it holds no samples")


def _decode(
    source: Path | bytes, needed: float = math.inf, wanted_rate: int | None = None, mono: bool = False
) -> tuple[Array, int, bool]:
    """Float32 [frames, channels], their rate, and whether that is the whole file.

    Decoding stops once there is enough to give `needed` samples at `wanted_rate`.
    """
    blocks, frames = [], 0
    for block, rate in _packets(source):
        blocks.append(block.mean(1, keepdims=True) if mono else block)
        if (frames := frames + len(block)) > (needed + _FILTER_REACH) * rate / (wanted_rate or rate) + _FILTER_REACH:
            return np.concatenate(blocks), rate, False
    return np.concatenate(blocks), rate, True


def read_blocks(file: Path | bytes, wanted_rate: int | None) -> Iterator[tuple[Array, int]]:
    """The file bit by bit, as [frames, channels] at `wanted_rate` or else its own, with that rate."""
    import soxr

    _require_file(file)
    resampler = None
    for block, rate in _packets(file):
        if wanted_rate not in (None, rate):
            resampler = resampler or soxr.ResampleStream(rate, wanted_rate, block.shape[1])
        yield resampler.resample_chunk(block) if resampler else block, wanted_rate or rate
    if resampler and wanted_rate:
        yield resampler.resample_chunk(block[:0], last=True), wanted_rate


@contextmanager
def wave_writer(file: Path, rate: int, channels: int) -> Iterator[Callable[[Array], None]]:
    """Gives a function that adds [frames, channels] to a WAV file. It holds floats, so nothing is clipped."""
    import av

    layout = {1: "mono", 2: "stereo"}.get(channels, f"{channels}c")
    with file.open("wb") as stream, av.open(stream, "w", "wav", options={"rf64": "auto"}) as container:
        track: Any = container.add_stream("pcm_f32le", rate, layout=layout)
        container.start_encoding()

        def write(samples: Array) -> None:
            if len(samples):
                frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples, FLOAT32).reshape(1, -1), "flt", layout)
                frame.sample_rate = rate
                container.mux(track.encode(frame))

        yield write


def _require_file(file: Path | bytes) -> None:
    if isinstance(file, Path) and not os.path.isfile(file):
        raise InvalidError("it is not a file" if os.path.exists(file) else "there is no such file")


def resample(samples: Array, rate: int, wanted: int) -> Array:
    """Samples at `rate` Hz, as [frames] or [frames, channels], in float32 at `wanted` Hz."""
    import soxr

    samples = np.ascontiguousarray(samples, FLOAT32)
    return samples if rate == wanted else np.asarray(soxr.resample(samples, rate, wanted))


def read_recording(file: Path | bytes, rate: int | None) -> Array:
    """The whole file, as the average of its channels, at `rate` Hz or else the file's own."""
    _require_file(file)
    samples, recorded_rate, _ = _decode(file, mono=True)
    if not len(samples := resample(samples[:, 0], recorded_rate, rate or recorded_rate)):
        raise InvalidError("it holds no samples")
    return samples


def read_audio(path: Path, type: Type, wanted_rate: int | None = None) -> Array:
    """Samples in −1..1, at `wanted_rate` or else the file's own, cut or padded to a length that the input takes."""
    if (axis := time_axis(type)) is None:
        raise InvalidError(f"it is audio, but the input is {describe(type)}, which is not a waveform")
    samples, rate, is_whole = _decode(path, dims.bounds(type.shape[axis])[1], wanted_rate)
    changes = [f"{'' if is_whole else 'over '}{len(samples):,} samples at {rate:,} Hz"]
    if wanted_rate is None:
        changes.append("not resampled")
    elif wanted_rate != rate:
        changes.append(f"resampled to {wanted_rate:,} Hz")
        samples = resample(samples, rate, wanted_rate)
    others = [dims.bounds(size)[0] for index, size in enumerate(type.shape) if index != axis]
    channels = dims.product(others)
    if channels != samples.shape[1]:
        if 1 not in (channels, samples.shape[1]):
            raise InvalidError(f"it has {samples.shape[1]} channels, but the input is {describe(type)}")
        changes.append(f"{samples.shape[1]} channels averaged" if channels == 1 else f"copied to {channels} channels")
        samples = samples.mean(1, keepdims=True).repeat(channels, 1)
    size = type.shape[axis]
    longer = [n for n in getattr(size, "choices", ()) if n >= len(samples)]
    length = min(longer) if longer else _nearest(size, len(samples))
    if length != len(samples):
        changes.append(f"{'cut' if length < len(samples) else 'padded with silence'} to {length:,} samples")
    if len(changes) > 1:
        _log.warning("%s: %s", path, ", ".join(changes))
    samples = np.pad(samples[:length], [(0, max(length - len(samples), 0)), (0, 0)])
    return np.ascontiguousarray(np.moveaxis(samples.reshape(length, *others), 0, axis), type.dtype)


def _nearest(size: Dim, found: int) -> int:
    if isinstance(size, Symbol) and size.choices:
        return min(size.choices, key=lambda choice: abs(choice - found))
    low, high = dims.bounds(size)
    return min(max(found, low), high)
