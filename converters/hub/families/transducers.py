"""RNN-T and TDT, as Parakeet and Nemotron: an encoder, and a decoder that reads its frames and its own last token."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.checkpoint.generation import generation_settings
from mil_lower.converters.hub.families import chunks, spectrograms, waveforms
from mil_lower.converters.hub.filter_banks import filter_bank
from mil_lower.converters.hub.recipe import Function, Recipe
from mil_lower.converters.hub.tasks import Task
from mil_lower.converters.source import Request
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import FLOAT32, INT32
from mil_lower.workflow.audio import Subwords
from mil_lower.workflow.data import Meaning
from mil_lower.workflow.meanings import ClassScores
from mil_lower.workflow.stages import Call, Inner, Transduce

_BLOCK = 8  # Frames in a call of the decoder. Most are blank, and only a token that is not needs another call.
_MOST_AT_ONCE = 32  # Tokens at one frame of a TDT. transformers sets no limit, but a model can get stuck.


class EncoderModule(spectrograms.SpectrogramModule):
    def outputs(self, **inputs: Tensor) -> dict[str, Tensor]:
        return {"encoded": self.model.get_audio_features(**inputs).pooler_output}


class DecoderModule(nn.Module):
    """The scores of some frames after `token`, and the LSTM's state with that token."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.decoder, self.joint, self.tokens = model.decoder, model.joint, model.config.vocab_size

    def forward(self, frames: Tensor, token: Tensor, hidden: Tensor, cell: Tensor) -> dict[str, Tensor]:
        """One step is written out, since the Neural Engine runs no recurrent op (rule N2)."""
        x, hiddens, cells = self.decoder.embedding(token.long()), [], []
        for layer, (from_x, from_h, *biases) in enumerate(self.decoder.lstm.all_weights):
            gates = nn.functional.linear(x, from_x, *biases[:1])
            enters, stays, new, leaves = (gates + nn.functional.linear(hidden[layer], from_h, *biases[1:])).chunk(4, 1)
            cells.append(stays.sigmoid() * cell[layer] + enters.sigmoid() * new.tanh())
            hiddens.append(x := leaves.sigmoid() * cells[-1].tanh())
        return self._outputs(frames, x[:, None], torch.stack(hiddens), torch.stack(cells))

    def reference(self, frames: Tensor, token: Tensor, hidden: Tensor, cell: Tensor) -> dict[str, Tensor]:
        x, state = self.decoder.lstm(self.decoder.embedding(token.long()[None]), (hidden, cell))
        return self._outputs(frames, x, *state)

    def _outputs(self, frames: Tensor, x: Tensor, hidden: Tensor, cell: Tensor) -> dict[str, Tensor]:
        scores = self.joint(encoder_hidden_states=frames, decoder_hidden_states=self.decoder.decoder_projector(x))
        durations = {"durations": scores[..., self.tokens :]} if scores.shape[2] > self.tokens else {}
        return {"logits": scores[..., : self.tokens], **durations, "next_hidden": hidden, "next_cell": cell}


def recipe(model: Any, task: Task, files: Files, request: Request) -> Recipe:
    config, bank = model.config, filter_bank(waveforms.load_extractor(files))
    blank, durations = config.blank_token_id, list(getattr(config, "durations", ()))
    start = generation_settings(files).get("decoder_start_token_id", blank)
    if strays := [token for token in (blank, start) if token not in range(config.vocab_size)]:
        raise InvalidError(f"its settings name the token {strays[0]!r}, but ids are 0 to {config.vocab_size - 1}")
    most = max(config.max_symbols_per_step, _MOST_AT_ONCE if durations else 1)
    calls: list[Inner] = [Call("encode"), Transduce("decode", start=start, durations=durations, most_at_once=most)]
    outputs: dict[str, Meaning] = {"logits": Subwords(blank), **({"durations": ClassScores()} if durations else {})}
    frames = spectrograms.frames_of(model, bank)
    if chunks.streams(model):
        found = chunks.recipe(model, bank, frames, calls, outputs, request)
    else:
        found = spectrograms.windowed(EncoderModule(model, task, bank, frames), calls, outputs)
    decoder, width = DecoderModule(model), config.decoder_hidden_size
    inputs: Any = {"frames": (FLOAT32, (1, _BLOCK, width)), "token": (INT32, (1,))}
    inputs |= dict.fromkeys(("hidden", "cell"), (FLOAT32, (config.num_decoder_layers, 1, width)))
    found.later, found.tokenizer = {"decode": Function(decoder, inputs, decoder.reference)}, files
    found.presets.notes.append(
        f"Call encode, and then decode on its frames, from token {start} and a state of zeros. Token {blank} is the "
        "blank. After any other, pass it, with next_hidden and next_cell."
    )
    return found
