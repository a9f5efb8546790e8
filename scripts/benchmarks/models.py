"""Real ONNX models for the benchmark and the tests, downloaded or exported once into the user's cache folder."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "mil-lower"


def minilm() -> Path:
    """Takes input_ids, attention_mask and token_type_ids of [batch_size, sequence_length]."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def resnet50() -> Path:
    """Takes `image` of [1, 3, 224, 224] and gives `output`. The first call needs PyTorch."""
    return _exported("resnet50")


def smollm2() -> Path:
    """Takes `input_ids` of [1, 32] and gives `output`. The first call needs PyTorch."""
    return _exported("smollm2")


def _exported(name: str) -> Path:
    if not (CACHE / name).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            (folder := Path(scratch) / name).mkdir()
            subprocess.run([sys.executable, "-I", __file__, name, folder / "model.onnx"], check=True, stdout=sys.stderr)
            if not (CACHE / name).exists():  # Another process may have been quicker.
                folder.rename(CACHE / name)
    return CACHE / name / "model.onnx"


def _export(name: str, path: str) -> None:
    import torch
    import transformers

    if name == "resnet50":
        net = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        feature, example, options = "image", torch.zeros(1, 3, 224, 224), {}
    else:
        net = transformers.AutoModelForCausalLM.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
        )
        feature, example, options = "input_ids", torch.zeros(1, 32, dtype=torch.int64), {"use_cache": False}

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.net(x, **options).logits

    torch.onnx.export(Logits().eval(), (example,), path, input_names=[feature], output_names=["output"], dynamo=True)


if __name__ == "__main__":
    _export(*sys.argv[1:])
