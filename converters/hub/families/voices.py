"""VITS and MMS: an encoder that says how long each token sounds, and a vocoder that turns frames into samples."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub.filter_banks import is_close
from mil_lower.converters.hub.loading import blaming, load_processor, refuse_own_code
from mil_lower.converters.hub.recipe import Function, Recipe, Size
from mil_lower.converters.hub.tasks import Task
from mil_lower.converters.source import Presets, Request
from mil_lower.graph.errors import Error, UnsupportedError
from mil_lower.graph.types import FLOAT32, INT32
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.stages import Call, Vocode
from mil_lower.workflow.text import Text
from mil_lower.workflow.voice import Speech

_TOKENS, _FRAMES = 512, 256  # In a call. With the usual 256 samples to a frame, the Neural Engine takes no more (N3).
_EXACT = {"*encode:*": "its durations are rounded up, and one frame more would shift all that follows"}


class _GivenNoise(TorchFunctionMode):
    """The model's own draws would be other ones in each run, so nothing could be compared or repeated."""

    def __init__(self, noise: Tensor) -> None:
        super().__init__()
        self._noise = noise

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._noise if function is torch.randn else function(*args, **(kwargs or {}))


class TextModule(nn.Module):
    """For each token, the mean and the spread of its frames, and how many those are."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, noise: Tensor, speaker: Tensor | None = None
    ) -> dict[str, Tensor]:
        model, mask = self.model, attention_mask[..., None].float()
        voice = None if speaker is None else model.embed_speaker(speaker.long())[..., None]
        found = model.text_encoder(input_ids.long(), mask, attention_mask, return_dict=True)
        draws = {"reverse": True} if model.config.use_stochastic_duration_prediction else {}
        with _GivenNoise(noise):
            logs = model.duration_predictor(found.last_hidden_state.mT, mask.mT, voice, **draws)
        outputs = {"means": found.prior_means * mask, "spreads": found.prior_log_variances.exp() * mask}
        return outputs | {"durations": (logs.exp() * mask.mT)[:, 0]} | ({} if voice is None else {"embedding": voice})


class VocoderModule(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.flow, self.decoder = model.flow, model.decoder

    def forward(self, latents: Tensor, frame_mask: Tensor, voice: Tensor | None = None) -> dict[str, Tensor]:
        """After the last real frame each convolution must see zeros, as its own padding would give."""

        def zeroed(x: Tensor) -> Tensor:
            return x * frame_mask.repeat_interleave(x.shape[2] // frame_mask.shape[1], 1)[:, None]

        with ExitStack() as hooks:
            for conv in self._convolutions(self.decoder):
                hooks.enter_context(conv.register_forward_pre_hook(lambda _, given: zeroed(given[0])))
            return {"waveform": zeroed(self._samples(latents, frame_mask, voice))[:, 0]}

    def reference(self, latents: Tensor, frame_mask: Tensor, voice: Tensor | None = None) -> dict[str, Tensor]:
        count = int(frame_mask.sum())
        samples = self._samples(latents[:, :count], frame_mask[:, :count], voice)[:, 0]
        return {"waveform": nn.functional.pad(samples, (0, samples.shape[1] // count * (latents.shape[1] - count)))}

    def reach(self, run: Callable[[int], Any]) -> int:
        """No sample depends on frames that are further away. `run` calls the module on so many."""
        spans = []

        def note(conv: Any, given: tuple[Tensor]) -> None:
            steps = conv.kernel_size[0] / conv.stride[0] if conv.transposed else conv.kernel_size[0] // 2
            spans.append(steps * conv.dilation[0] / given[0].shape[2])

        with ExitStack() as hooks:
            for conv in self._convolutions(self):
                hooks.enter_context(conv.register_forward_pre_hook(note))
            run(1)
        return math.ceil(sum(spans))

    def _samples(self, latents: Tensor, frame_mask: Tensor, voice: Tensor | None) -> Tensor:
        mask = frame_mask[:, None]
        return torch.as_tensor(self.decoder(self.flow(latents.mT, mask, voice, reverse=True) * mask, voice))

    @staticmethod
    def _convolutions(part: nn.Module) -> list[nn.Module]:
        return [
            one for one in part.modules() if isinstance(one, nn.Conv1d | nn.ConvTranspose1d) and one.kernel_size[0] > 1
        ]


def recipe(model: Any, task: Task, files: Files, request: Request) -> Recipe:
    config = model.config
    if not all(hasattr(model, part) for part in ("text_encoder", "duration_predictor", "flow", "decoder")):
        raise UnsupportedError(
            f"of the models for {task.name}, only VITS and MMS convert, and not {type(model).__name__}"
        )
    vocoder, speakers = VocoderModule(model), config.num_speakers if config.num_speakers > 1 else 0
    voice = torch.ones(1, config.speaker_embedding_size, 1) if speakers else None

    def trial(call: Any, frames: int, real: int) -> Tensor:
        latents = torch.randn(1, frames, config.flow_size, generator=torch.Generator().manual_seed(0))
        return torch.as_tensor(call(latents, (torch.arange(frames) < real).float()[None], voice)["waveform"])

    with blaming("transformers cannot run its vocoder on padded frames"):
        reach = vocoder.reach(lambda frames: trial(vocoder.reference, frames, frames))
        if not is_close(trial(vocoder, 8, 5), trial(vocoder.reference, 8, 5)):
            raise UnsupportedError("padding changes the samples that its vocoder gives")
    inputs: Any = dict.fromkeys(("input_ids", "attention_mask"), (INT32, (1, "sequence")))
    inputs |= {"noise": (FLOAT32, (1, 2, "sequence"))} | ({"speaker": (INT32, (1,))} if speakers else {})
    later: Any = {"latents": (FLOAT32, (1, "frames", config.flow_size)), "frame_mask": (FLOAT32, (1, "frames"))}
    later |= {} if voice is None else {"voice": (FLOAT32, tuple(voice.shape))}
    settings = map(float, (config.speaking_rate, config.noise_scale, config.noise_scale_duration))
    stages: Any = [Call("encode"), Vocode("decode", [], math.prod(config.upsample_rates), reach, *settings)]
    speech = _with_letters(Speech(config.sampling_rate, speakers), files)
    note = "Call encode, repeat each token's row for its duration, rounded up, and call decode on those frames."
    return Recipe(
        TextModule(model),
        inputs,
        {"sequence": Size(_TOKENS, 8, unit="tokens"), "frames": Size(max(_FRAMES, 4 * reach), 2 * reach + 1)},
        Workflow(stages, {"input_ids": Text(config.vocab_size, mask="attention_mask")}, outputs={"waveform": speech}),
        Presets(exact=_EXACT, notes=[note], metadata={"sample_rate": str(speech.rate)}),
        tokenizer=None if speech.letters else files,
        later={"decode": Function(vocoder, later, vocoder.reference)},
    )


def _with_letters(speech: Speech, files: Files) -> Speech:
    """A tokenizer that only looks up letters becomes data, so that the package needs no transformers to speak."""
    try:
        refuse_own_code(files, "tokenizer_config.json")
        own = load_processor("AutoTokenizer", files.folder, "tokenizer")
    except Error:  # The summary will say that the package holds none.
        return speech
    if not getattr(own, "normalize", False) or own.phonemize or own.is_uroman:
        return speech
    letters = {letter: token for letter, token in own.encoder.items() if len(letter) == 1}
    letters |= {old: letters[new] for old, new in [("ț", own._preprocess_char("ț"))] if new in letters}
    found = replace(speech, letters=letters, blank=0 if own.add_blank else None)
    text = " ".join(letters)
    return found if all(found.spelled(one) == own.encode(one) for one in (text, f"{text[::-1].upper()} ☃")) else speech
