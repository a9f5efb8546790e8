"""Files that are mistaken for ONNX models, and what to do with each."""

from __future__ import annotations

from pathlib import Path

_PYTORCH = (
    "a PyTorch file: load the model and pass it to mil_lower.convert, or save it with torch.export.save as a .pt2 file "
    "or with torch.jit.save, or export it with torch.onnx.export"
)
_TF2ONNX = "export it with `python -m tf2onnx.convert {} --output model.onnx`"
_KERAS = "a Keras (TensorFlow) file: load the model, and export it with model.export('model.onnx', format='onnx')"
_SAVED_MODEL = f"a TensorFlow SavedModel: {_TF2ONNX.format('--saved-model FOLDER')}"
_CORE_ML = "a Core ML model already: give the ONNX model that it was made from"
LFS_POINTER = "a Git LFS pointer, not the file itself: run `git lfs pull`, or download the file again"

_BY_START = {
    b"version https://git-lfs": LFS_POINTER,
    b"\x80\x02\x8a\x0a": _PYTORCH,  # The pickle that torch.save wrote before version 1.6.
    b"\x89HDF": _KERAS,
    b"GGUF": "a GGUF file: give the Hugging Face checkpoint that it was made from",
    b"<!doctype html": "a web page: download the raw file, not the page that shows it",
    b"<html": "a web page: download the raw file, not the page that shows it",
    b"\x1f\x8b": "a gzip archive: unpack it first",
}
_BY_SUFFIX = {
    **dict.fromkeys((".pt", ".pth", ".ptl", ".ckpt"), _PYTORCH),
    **dict.fromkeys((".h5", ".hdf5", ".keras"), _KERAS),
    **dict.fromkeys((".mlmodel", ".mlpackage", ".mlmodelc"), _CORE_ML),
    ".pb": f"a TensorFlow graph: {_TF2ONNX.format('--graphdef FILE --inputs NAME:0 --outputs NAME:0')}",
    ".tflite": f"a TensorFlow Lite model: {_TF2ONNX.format('--tflite FILE')}",
    ".ort": "in ONNX Runtime's own format: give the .onnx file that it was made from",
}


def other_format(path: Path) -> str | None:
    """What a file or folder that is not an ONNX model seems to be, with advice on getting an ONNX model from it."""
    if path.name == "saved_model.pb" or (path / "saved_model.pb").is_file():
        return _SAVED_MODEL
    if path.is_dir():
        return _BY_SUFFIX.get(path.suffix.lower())
    with path.open("rb") as file:
        head = file.read(1024).removeprefix(b"\xef\xbb\xbf").lstrip()
    for start, meaning in _BY_START.items():
        if head.lower().startswith(start.lower()):
            return meaning
    suffix = {b"TFL3": ".tflite", b"ORTM": ".ort"}.get(head[4:8], path.suffix.lower())
    if suffix not in _BY_SUFFIX and head.startswith(b"PK\x03\x04"):
        return _PYTORCH if b"/data" in head else "a zip archive: unpack it first"
    if suffix not in _BY_SUFFIX and head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        return "a Python pickle: load the model in its own framework, such as PyTorch, and export it to ONNX"
    return _BY_SUFFIX.get(suffix)
