"""Saving a run's outputs."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mil_lower.answering.drawing import in_grey
from mil_lower.cli.subtitles import SUBTITLE_SUFFIXES
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array
from mil_lower.package.destination import scratch_beside
from mil_lower.package.names import Namer
from mil_lower.samples.audio import wave_writer

_PICTURE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}


def is_picture_file(path: Path) -> bool:
    return path.suffix.lower() in _PICTURE_FORMATS


def is_audio_file(path: Path) -> bool:
    return path.suffix.lower() == ".wav"


def check_output_file(path: Path, inputs: Iterable[str]) -> None:
    """Each of the inputs is a file, or NAME=FILE."""
    if path.suffix.lower() not in (".npz", ".wav", *_PICTURE_FORMATS, *SUBTITLE_SUFFIXES) or path.is_dir():
        raise InvalidError(
            f"{path}: the outputs need a file whose name ends in .npz, for a picture in .png or .jpg, "
            "for audio in .wav, or for subtitles in .srt or .vtt"
        )
    files = [os.path.expanduser(file) for given in inputs for file in (given, given.partition("=")[2])]
    if path.exists() and any(os.path.exists(file) and path.samefile(file) for file in files):
        raise InvalidError(f"{path} holds the inputs: save the outputs under another name")


def save_pictures(path: Path, outputs: Mapping[str, Any], inputs: Sequence[str]) -> list[str]:
    """One picture goes to `path`, and several to files like it that end in their names. Returns the files."""
    if not (pictures := {name: one for name, one in outputs.items() if isinstance(one, Image.Image)}):
        raise InvalidError(f"{path}: the package gives no picture. Save an .npz, or convert with --image OUTPUT")
    namer = Namer()
    files = [path.with_stem(f"{path.stem}-{namer.claim(name)}") for name in pictures] if len(pictures) > 1 else [path]
    for file in files:
        check_output_file(file, inputs)
    for file, picture in zip(files, pictures.values(), strict=True):
        with scratch_beside(file) as scratch:
            picture = in_grey(np.asarray(picture)) if picture.mode == "F" else picture
            picture.save(scratch / "new", _PICTURE_FORMATS[path.suffix.lower()], quality=95)
            (scratch / "new").replace(file)
    return list(map(str, files))


@contextmanager
def audio_saver(path: Path, rate: int, channels: int) -> Iterator[Callable[[Array], None]]:
    """Gives a function that adds [frames, channels]. The file appears once it is whole."""
    with scratch_beside(path) as scratch:
        with wave_writer(scratch / "new", rate, channels) as write:
            yield write
        (scratch / "new").replace(path)


def save_speech(path: Path, samples: Sequence[float], rate: int) -> None:
    with audio_saver(path, rate, 1) as write:
        write(np.array(samples)[:, None])


def save_arrays(path: Path, outputs: Mapping[str, Any]) -> None:
    """Write a whole .npz or none. `numpy.savez` would take arrays named "file" or "allow_pickle" for its options."""
    if is_audio_file(path):
        raise InvalidError(f"{path}: the package gives no audio. Save an .npz")
    with scratch_beside(path) as scratch:
        with zipfile.ZipFile(scratch / "new", "w") as archive:
            for name, output in outputs.items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, _as_array(output), allow_pickle=False)
        (scratch / "new").replace(path)


def _as_array(output: Any) -> Array:
    if isinstance(output, dict):
        return np.array(list(output.items()), [("label", np.array(list(output)).dtype), ("value", float)])
    return np.asarray(output)
