"""MiniLM and ResNet-50 at four bits, with and without samples, on real sentences and photos that are not among those.

The sentences are from Python's reference manual, and the photos are the twenty of ImageNet that foolbox carries.
"""

from __future__ import annotations

import re
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from tokenizers import Tokenizer

import mil_lower
from scripts.benchmarks.models import minilm, resnet50

FORMATS = ("palette4", "int4")
Feeds = list[dict[str, Any]]


def run() -> list[dict[str, Any]]:
    photos, dims = _photos(), {"batch_size": 1, "sequence_length": "1..128"}
    models = {
        "MiniLM-L6": (minilm(), _sentences("types")[:64], _sentences("exceptions", "naming")[:48], {"dims": dims}),
        "ResNet-50": (resnet50(), photos[:12], photos[12:], {}),
    }
    return [
        {"model": name, **_row(path, held_out, weights=weights, inputs=inputs, **options)}
        for name, (path, samples, held_out, options) in models.items()
        for weights in FORMATS
        for inputs in (None, samples)
    ]


def _row(model: Path, held_out: Feeds, **options: Any) -> dict[str, Any]:
    reference = onnxruntime.InferenceSession(model)
    output = reference.get_outputs()[0].name
    want = np.concatenate([reference.run([output], feeds)[0].ravel() for feeds in held_out])
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        summary = mil_lower.convert(model, Path(folder) / "m.mlpackage", target="iOS18", keep_failed=True, **options)
        seconds, package = time.perf_counter() - start, mil_lower.load(summary.package, runtime="simulator")
        got = np.concatenate([package.predict(feeds)[output].ravel() for feeds in held_out])
    row = {"weights": options["weights"], "samples": len(options["inputs"] or ()), "seconds": seconds}
    row |= {"package MB": summary.size / 1e6, "SNR dB": float(10 * np.log10(want @ want / np.sum((got - want) ** 2)))}
    print(row, file=sys.stderr, flush=True)
    return row


def _sentences(*chapters: str) -> Feeds:
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.no_padding()
    text = " ".join(word for chapter in chapters for word in topics[chapter].split())
    prose = [one for one in re.split(r"(?<=\.) (?=[A-Z])", text) if 40 < len(one) < 300 and not set("*=") & set(one)]
    rows = [np.array([tokenizer.encode(sentence).ids], np.int64) for sentence in prose]
    return [{"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": np.zeros_like(x)} for x in rows]


def _photos() -> Feeds:
    files = sorted(str(file.locate()) for file in metadata.files("foolbox") or () if file.name.startswith("imagenet_"))
    pixels = [np.asarray(ImageOps.fit(Image.open(file).convert("RGB"), (224, 224))) / 255 for file in files]
    scaled = (np.array(pixels) - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return [{"image": photo.transpose(2, 0, 1)[None].astype(np.float32)} for photo in scaled]
