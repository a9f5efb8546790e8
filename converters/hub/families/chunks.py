"""A transducer's encoder that attends to chunks of the past, as Nemotron's does, with one chunk in each call."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from mil_lower.converters.checkpoint.facts import dim_count
from mil_lower.converters.hub.filter_banks import EXACT, FEATURES, MASK, FilterBank, Nemo, is_close, trial_clip
from mil_lower.converters.hub.loading import blaming
from mil_lower.converters.hub.recipe import Recipe
from mil_lower.converters.hub.silence import is_real, real_lengths
from mil_lower.converters.source import Presets, Request
from mil_lower.converters.torch_import.tensors import array_of, tensor_of
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.types import FLOAT32, Array, Type
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.data import Meaning, Workflow
from mil_lower.workflow.interpreter import Interpreter
from mil_lower.workflow.overlaps import frame_stream
from mil_lower.workflow.stages import Chunks, Frames, Inner, Windows

_DIM = "chunk"


def streams(model: Any) -> bool:
    return hasattr(model.encoder.config, "default_num_lookahead_tokens")


class _Past:
    """Stands in for a cache of transformers. Each tensor that it is given follows the next row of `old` on axis 2."""

    def __init__(self, old: Tensor) -> None:
        self.old, self.new = old, list[Tensor]()

    def update(self, *given: Any, **options: Any) -> Any:
        joined = []
        for tensor in (one for one in given if isinstance(one, Tensor)):
            joined.append(torch.cat([self.old[len(self.new)][None], tensor], 2))
            self.new.append(joined[-1][:, :, tensor.shape[2] :])
        return joined if len(joined) > 1 else joined[0]


class ChunkModule(nn.Module):
    """A window of audio starts `back` frames before its chunk, which is all the past that subsampling needs."""

    def __init__(self, model: Any, bank: Nemo, frames: Frames, size: int) -> None:
        super().__init__()
        config, self.model, self.bank, self.size = model.encoder.config, model, bank, size
        self.span, self.step = frames.span, frames.step
        factor, kernel, stride = (
            config.subsampling_factor,
            config.subsampling_conv_kernel_size,
            config.subsampling_conv_stride,
        )
        self.back = math.ceil((kernel - 1) * (factor - 1) / (stride - 1) / factor)
        self.left, self.edge = (config.sliding_window - 1) // size * size, bank.size // 2 + 1
        self.lead = self.back * self.step + self.edge
        layers, heads, width = config.num_hidden_layers, config.num_attention_heads, config.hidden_size
        self.shapes = {
            "audio": (1, self.lead + (size - 1) * self.step + bank.size // 2),
            "filled": (1, max(self.left, self.back)),
            "attended": (2 * layers, heads, self.left, width // heads),
            "convolved": (layers, width, config.conv_kernel_size - 1),
        }

    def forward(self, audio: Tensor, filled: Tensor, attended: Tensor, convolved: Tensor) -> dict[str, Tensor]:
        encoder, made = self.model.encoder, self.bank(audio, self.edge)
        count = (real_lengths(audio, 1) - self.lead - self.span) // self.step + 1
        real = torch.where(is_real(count, self.size), 1.0, 0.0)
        known = torch.cat([filled, real], 1)
        x = self._subsampled(made, known[:, -self.size - self.back :])[:, self.back :] * encoder.input_scale
        given = {
            "attention_mask": known[:, None, None, -self.size - self.left :] > 0.5,
            "position_embeddings": encoder.encode_positions(x, cached_frames=self.left),
            "cache": (keys := _Past(attended)),
            "padding_cache": (steps := _Past(convolved)),
        }
        for layer in encoder.layers:
            x = layer(x, **given)
        with patch.object(encoder, "forward", lambda **_: BaseModelOutputWithPooling(x)):
            encoded = self.model.get_audio_features(input_features=made[FEATURES]).pooler_output
        past = {"next_attended": torch.cat(keys.new), "next_convolved": torch.cat(steps.new)}
        return {"encoded": encoded * real[..., None], "next_filled": known[:, self.size :], **past}

    def _subsampled(self, made: Mapping[str, Tensor], known: Tensor) -> Tensor:
        """Before a recording's start each convolution must see zeros, as its own padding would give."""

        def zeroed(conv: nn.Module, given: tuple[Tensor]) -> Tensor:
            steps = given[0].shape[2]
            return given[0] * known.repeat_interleave((steps - 1) // (known.shape[1] - 1), 1)[:, None, :steps, None]

        with ExitStack() as hooks:
            for module in self.model.encoder.subsampling.modules():
                if isinstance(module, nn.Conv2d) and module.kernel_size[0] > 1:
                    hooks.enter_context(module.register_forward_pre_hook(zeroed))
            return torch.as_tensor(self.model.encoder.subsampling(made[FEATURES], made[MASK]))


def recipe(
    model: Any, bank: FilterBank, frames: Frames, calls: list[Inner], outputs: Mapping[str, Meaning], request: Request
) -> Recipe:
    config = model.encoder.config
    size = dim_count(request, _DIM, config.sliding_window - 1, config.default_num_lookahead_tokens + 1)
    if not isinstance(bank, Nemo) or bank.normalizes:
        raise UnsupportedError("its feature extractor needs the whole recording, so it cannot be read in chunks")
    module = ChunkModule(model, bank, frames, size)
    windows = Windows(calls, frames=frames, chunks=Chunks(module.size, module.lead, list(module.shapes)[1:]))
    workflow = Workflow([windows], {"audio": Audio(bank.rate, bank.least, True)}, outputs=dict(outputs))
    _check(module, workflow)
    note = (
        f"A call of encode takes {module.size} new frames (--dim {_DIM}=N), which are {module.size * frames.step} "
        f"samples, after the {module.lead} before them. Pass each output next_X as the next call's X, at first zeros."
    )
    inputs = {name: (FLOAT32, shape) for name, shape in module.shapes.items()}
    return Recipe(module, inputs, {}, workflow, Presets(exact=EXACT, notes=[note]), own_dims=(_DIM,))


def _check(module: ChunkModule, workflow: Workflow) -> None:
    """Chunk by chunk it must give what transformers gives for a whole clip, which is longer than what it remembers."""

    def engine(function: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return {name: array_of(x) for name, x in module(**{k: tensor_of(x) for k, x in inputs.items()}).items()}

    types = {"encode": {name: Type(FLOAT32, shape) for name, shape in module.shapes.items()}, "decode": {}}
    length = (module.left + module.size + 1) * module.step + module.step // 3
    stream, clip = frame_stream(Interpreter(workflow, types, engine)), trial_clip(length, length)
    with blaming("transformers cannot run it"):
        got = torch.cat([tensor_of(rows) for rows in stream.of([clip[0].numpy()])])
        want = module.model.get_audio_features(**module.bank.wanted(clip), num_lookahead_tokens=module.size - 1)
    if not is_close(got, want.pooler_output[0, : want.attention_mask.sum()]):
        raise UnsupportedError(f"in chunks, {type(module.model).__name__} gives other frames than for a whole clip")
