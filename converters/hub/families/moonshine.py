"""Moonshine: an encoder that reads a waveform of any length, and a decoder. The package hides a window's padding."""

from __future__ import annotations

import sys
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from mil_lower.converters.checkpoint.facts import DEFAULT_ANSWER, dim_count, token_count
from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub.families.waveforms import load_extractor
from mil_lower.converters.hub.recipe import Encoder
from mil_lower.converters.hub.silence import first_span, frames_after, is_real, real_lengths
from mil_lower.converters.source import Request
from mil_lower.converters.torch_import.tracer import Tracer
from mil_lower.graph.dims import UNBOUNDED
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import FLOAT32
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.stages import Frames, Windows

_SECONDS = 30


class _Padding(nn.Module):
    """As a module, it tells which frames are real. Its hooks make the model heed that."""

    def __init__(self) -> None:
        super().__init__()
        self.frames, self.least, self.multiple = Frames(1, 1), 1, 1
        self.most = UNBOUNDED  # Samples.
        self._given: tuple[Tensor, Tensor] | None = None  # The real samples and frames, if the audio is padded.

    def forward(self, audio: Tensor) -> dict[str, Tensor]:
        counts = (real_lengths(audio, self.least) - self.frames.span) // self.frames.step + 1
        return {"mask": is_real(counts, self.frames.count(audio.shape[1])).long()}

    def hook(self, model: Any) -> Any:
        encoder = model.get_encoder()
        frames = frames_after(module for module in encoder.modules() if isinstance(module, nn.Conv1d))
        if hasattr(encoder, "groupnorm"):
            self.frames, self.least = frames, frames.span
            encoder.groupnorm.register_forward_hook(partial(self._normalized, encoder.conv1))
        elif hasattr(encoder, "embedder"):  # Its convolutions are causal, and read runs of samples.
            self.multiple = encoder.embedder.frame_len
            self.frames, self.least = Frames(1, frames.step * self.multiple), frames.step * self.multiple
            self.most = model.get_decoder().pos_emb.num_embeddings * self.frames.step
            encoder.embedder.register_forward_hook(lambda _, __, made: self._given and (made[0], None))
            for layer, window in zip(encoder.layers, encoder.config.sliding_windows, strict=True):
                layer.register_forward_pre_hook(partial(self._mask_window, window), with_kwargs=True)
        else:
            raise UnsupportedError(f"padding cannot be hidden from the encoder of {type(model).__name__}")
        encoder.register_forward_pre_hook(self._mask_samples, with_kwargs=True)
        model.base_model.register_forward_pre_hook(self._mask_frames, with_kwargs=True)
        return model

    def _mask_samples(self, encoder: Any, given: tuple[Tensor], named: dict[str, Any]) -> Any:
        audio, mask, self._given = given[0], named["attention_mask"], None
        if mask.shape == audio.shape:  # The reference's call.
            return None
        self._given = (lengths := real_lengths(audio, self.least)), mask
        # An encoder with a group norm takes each frame's mask from the sample at which it starts.
        kept = lengths - self.frames.span + 1 if hasattr(encoder, "groupnorm") else lengths
        return given, named | {"attention_mask": is_real(kept, audio.shape[1])}

    def _mask_window(self, window: tuple[int, int], layer: Any, given: tuple[Tensor], named: dict[str, Any]) -> Any:
        """transformers builds this mask with `vmap`, which cannot be exported."""
        if self._given is None:
            return None
        places = torch.arange(given[0].shape[1])
        sees = sys.modules[type(layer).__module__].sliding_window_mask_function(window)
        hidden = ~sees(0, 0, places[:, None], places) | (self._given[1] == 0)
        return given, named | {"attention_mask": torch.where(hidden, torch.finfo().min, 0.0)[None, None]}

    def _normalized(self, conv: nn.Conv1d, norm: Any, given: tuple[Tensor], made: Tensor) -> Tensor:
        if self._given is None:
            return made
        x, counts = given[0], (self._given[0] - first_span(conv)) // conv.stride[0] + 1
        real = is_real(counts, x.shape[2])[:, None].to(x.dtype)
        centred = (x - (x * real).mean(1, keepdim=True).sum(2, keepdim=True) / counts) * real
        variance = centred.square().mean(1, keepdim=True).sum(2, keepdim=True) / counts
        return torch.as_tensor(centred * (variance + norm.eps).rsqrt() * norm.weight[:, None] + norm.bias[:, None])

    @staticmethod
    def _mask_frames(model: Any, given: Any, named: dict[str, Any]) -> Any:
        """The decoder looks for its mask among the encoder's outputs, and may write into those."""
        encoded = named["encoder_outputs"]
        own = {"last_hidden_state": encoded[0].clone(), "hidden_states": None, "attentions": None}
        mask = getattr(encoded, "attention_mask", named["attention_mask"])
        return given, named | {"encoder_outputs": SimpleNamespace(**own, attention_mask=mask)}


def encoder(files: Files, config: Any, request: Request) -> Encoder | None:
    kind = transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING.get(type(config), None)
    if getattr(kind, "main_input_name", None) != "input_values" or not hasattr(
        kind, "_get_feat_extract_output_lengths"
    ):
        return None
    files.fetch(["*processor_config.json"])
    if getattr(extractor := load_extractor(files), "do_normalize", False):
        raise UnsupportedError("its feature extractor normalises the waveform, which Moonshine's does not")
    rate, padding = int(extractor.sampling_rate), _Padding()
    asked = dim_count(request, "samples", None, _SECONDS * rate, least=rate)

    def declare(graph: Graph) -> dict[str, Any]:
        audio = graph.input("audio", FLOAT32, (1, min(asked, padding.most) // padding.multiple * padding.multiple))
        return {"source": audio, **Tracer(padding)({"audio": audio})}

    def process(inputs: Any) -> dict[str, Tensor]:
        length = int(real_lengths(audio := torch.tensor(inputs["audio"]), padding.least))
        total = length + -length % padding.multiple
        return {"source": audio[:, :total], "mask": is_real(torch.tensor([[length]]), total).long()}

    return Encoder(
        kind,
        token_count(request.context, config.max_position_embeddings, DEFAULT_ANSWER),
        lambda model: {"audio": Audio(rate, padding.least, zeros_are_padding=True)},
        declare,
        process,
        "one channel of audio (--dim samples=N), in -1..1 and padded with zeros",
        lambda encode, generate: [Windows([encode, generate])],
        dims=("samples",),
        prepare=padding.hook,
    )
