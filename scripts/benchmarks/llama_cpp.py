"""A SmolLM2 checkpoint in llama.cpp's formats, with an importance matrix. Its commands must be on the PATH."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.checkpoint.tensors import read_entries
from scripts.benchmarks.measure import measure_with_cpu

_ROW = 256


class Cost(NamedTuple):
    cpu_seconds: float
    peak: int


class LlamaCpp:
    def __init__(self, checkpoint: Path, text: str, folder: Path) -> None:
        """Makes the importance matrix on `text`, in which special tokens are spelled out."""
        self._config, self._folder = json.loads((checkpoint / "config.json").read_text()), folder
        self._entries = read_entries(Files(checkpoint))
        self._names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self._config["num_hidden_layers"])
        self._floats, self._matrix = folder / "f16.gguf", folder / "imatrix.gguf"
        self._write(json.loads((checkpoint / "tokenizer.json").read_text(encoding="utf-8")))
        (folder / "text.txt").write_text(text, encoding="utf-8")
        flags = ["-f", folder / "text.txt", "-c", str(_ROW), "-t", "1", "--parse-special", "--no-escape", "--no-ppl"]
        self._calibration = _cost("llama-imatrix", "-m", self._floats, "-o", self._matrix, *flags)

    def quantize(self, name: str) -> tuple[Path, Cost]:
        """The file, and what it took to make, with the importance matrix."""
        path = self._folder / f"{name}.gguf"
        own = _cost("llama-quantize", "--imatrix", self._matrix, self._floats, path, name, "1")
        return path, Cost(own.cpu_seconds + self._calibration.cpu_seconds, max(own.peak, self._calibration.peak))

    def load_into(self, model: Any, path: Path) -> None:
        """Gives transformers' model the numbers that the file stands for."""
        stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        for name, parameter in model.named_parameters():
            tensor = stored[self._names.get_name(name, try_suffixes=[".weight"])]
            numbers = gguf.dequantize(tensor.data, tensor.tensor_type)
            parameter.detach().numpy()[self._row_order(name, len(numbers))] = numbers

    def _row_order(self, name: str, count: int) -> Any:
        """llama.cpp rotates neighbouring channels of a head, where transformers pairs its two halves."""
        rows, size = np.arange(count), self._config["hidden_size"] // self._config["num_attention_heads"]
        return rows.reshape(-1, 2, size // 2).mT.ravel() if name.endswith(("q_proj.weight", "k_proj.weight")) else rows

    def _write(self, tokenizer: dict[str, Any]) -> None:
        config, writer = self._config, gguf.GGUFWriter(self._floats, "llama", use_temp_file=True)
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_rope_freq_base(config["rope_theta"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
        tokens = sorted(vocabulary, key=vocabulary.get)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(tokens)
        writer.add_token_types([gguf.TokenType.CONTROL if one in special else gguf.TokenType.NORMAL for one in tokens])
        writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
        writer.add_bos_token_id(config["bos_token_id"])
        writer.add_eos_token_id(config["eos_token_id"])
        writer.add_add_bos_token(False)
        for name, entry in self._entries.items():
            numbers = entry.load()[self._row_order(name, entry.shape[0])]
            stored = numbers.astype(np.float16) if numbers.ndim > 1 else numbers
            writer.add_tensor(self._names.get_name(name, try_suffixes=[".weight"]), stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _cost(*command: str | Path) -> Cost:
    _, peak, cpu = measure_with_cpu(command, timeout=3600)
    return Cost(cpu, peak)
