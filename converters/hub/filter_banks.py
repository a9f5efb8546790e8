"""Feature extractors as modules, so that a package takes samples. Each form is tried against the checkpoint's own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers.audio_utils import mel_filter_bank

from mil_lower.converters.hub.loading import blaming
from mil_lower.converters.hub.silence import is_real, real_lengths
from mil_lower.graph.errors import UnsupportedError

FEATURES, MASK = "features", "mask"  # What a bank gives. The first is the model's main input.
EXACT = {"*:bank/*": "a filter bank's powers span more than fp16's range"}  # For a module that holds one as `bank`.
_LARGEST_ERROR = 1e-3


class FilterBank(nn.Module):
    """Zeros at the end of a clip are padding."""

    least = 1  # Samples.
    length: int | None = None  # The samples that it takes, if the model needs a fixed number of frames.
    surplus = 0  # It gives the frames of so many samples more than there are, and masks them.
    pads = False  # The extractor itself pads with zeros, so they need no hiding.

    def __init__(self, extractor: Any, filters: Any) -> None:
        """`filters` is [bands, bins]."""
        super().__init__()
        self.extractor, self.rate = extractor, int(extractor.sampling_rate)
        self.filters = nn.Buffer(torch.as_tensor(filters).float().contiguous())

    def count(self, samples: Tensor) -> Tensor:
        """The frames of so many samples."""
        raise NotImplementedError

    def wanted(self, audio: Tensor) -> dict[str, Tensor]:
        """What the extractor makes of one clip without its padding, under the names of the model's arguments."""
        clip = audio[0, : int(real_lengths(audio, self.least))].numpy()
        return dict(self.extractor(clip, sampling_rate=self.rate, return_tensors="pt"))

    def _bands(self, spectrum: Tensor) -> Tensor:
        """[batch, bins, frames] as [batch, bands, frames]."""
        return self.filters @ (spectrum.real.square() + spectrum.imag.square())


class Nemo(FilterBank):
    def __init__(self, extractor: Any, normalizes: bool) -> None:
        kept = getattr(torch, getattr(extractor, "mel_filters_dtype", "float32"))
        super().__init__(extractor, extractor.mel_filters.to(kept))
        self.size, self.hop, self.normalizes = int(extractor.n_fft), int(extractor.hop_length), normalizes
        self.window = nn.Buffer(torch.hann_window(extractor.win_length, periodic=False).to(kept).float())
        self.emphasis, self.least = float(extractor.preemphasis or 0), 2 * self.hop
        self.surplus = self.hop

    def count(self, samples: Tensor) -> Tensor:
        return samples // self.hop

    def forward(self, audio: Tensor, lead: int | None = None) -> dict[str, Tensor]:
        """With `lead`, the first frame is centred on that sample, and none reaches beyond the clip."""
        lengths = real_lengths(audio, self.least)
        earlier = nn.functional.pad(audio[:, :-1], (1, 0))
        audio = torch.where(is_real(lengths, audio.shape[1]), audio - self.emphasis * earlier, 0)
        audio = nn.functional.pad(audio, [self.size // 2] * 2) if lead is None else audio[:, lead - self.size // 2 :]
        spectrum = torch.stft(audio, self.size, self.hop, len(self.window), self.window, False, return_complex=True)
        features = (self._bands(spectrum) + 2**-24).log().mT
        counts = self.count(lengths - lead if lead else lengths)
        real = is_real(counts, features.shape[1])
        if self.normalizes:
            centred, variance = _moments(features, real, counts)
            features = centred / (variance.sqrt() + 1e-5)
        return {FEATURES: torch.where(real[..., None], features, 0), MASK: real}


class _Kaldi(FilterBank):
    _SPAN, _HOP, _SIZE, _EMPHASIS, _FLOOR = 400, 160, 512, 0.97, 2**-23
    least = _SPAN

    def __init__(self, extractor: Any, window_power: float, gain: float) -> None:
        rate, spacing = extractor.sampling_rate, {"mel_scale": "kaldi", "triangularize_in_mel_space": True}
        filters = mel_filter_bank(self._SIZE // 2 + 1, extractor.num_mel_bins, 20, rate // 2, rate, **spacing)
        super().__init__(extractor, filters.T)
        self.window = nn.Buffer(gain * torch.hann_window(self._SPAN, periodic=False) ** window_power)

    def _frames(self, samples: Tensor) -> Tensor:
        return (samples - self._SPAN) // self._HOP + 1

    def _features(self, audio: Tensor) -> Tensor:
        frames = audio.unfold(1, self._SPAN, self._HOP)
        frames = frames - frames.mean(2, keepdim=True)
        frames = frames - self._EMPHASIS * torch.cat([frames[..., :1], frames[..., :-1]], 2)
        return self._bands(torch.fft.rfft(frames * self.window, self._SIZE).mT).clamp(min=self._FLOOR).log().mT


class _Padded(_Kaldi):
    """AST's. The frames after a clip are 0 before all are scaled."""

    def __init__(self, extractor: Any) -> None:
        super().__init__(extractor, 1, 1)
        self.length = self._SPAN + (extractor.max_length - 1) * self._HOP
        self.mean = float(extractor.mean if extractor.do_normalize else 0)
        self.spread = float(2 * extractor.std if extractor.do_normalize else 1)

    def forward(self, audio: Tensor) -> dict[str, Tensor]:
        features = self._features(audio)
        real = is_real(self._frames(real_lengths(audio, self.least)), features.shape[1])
        return {FEATURES: (torch.where(real[..., None], features, 0) - self.mean) / self.spread}


class _Stacked(_Kaldi):
    """w2v-BERT's. Each band is normalised, and neighbouring frames become one."""

    def __init__(self, extractor: Any) -> None:
        super().__init__(extractor, 0.85, 2**15)
        self.stack = int(extractor.stride)
        self.least = self._SPAN + self.stack * self._HOP

    def count(self, samples: Tensor) -> Tensor:
        return self._frames(samples) // self.stack

    def forward(self, audio: Tensor) -> dict[str, Tensor]:
        features, lengths = self._features(audio), real_lengths(audio, self.least)
        counts, kept = self._frames(lengths), features.shape[1] // self.stack
        centred, variance = _moments(features, is_real(counts, features.shape[1]), counts)
        features = (centred / (variance + 1e-7).sqrt())[:, : kept * self.stack].reshape(len(audio), kept, -1)
        return {FEATURES: features, MASK: is_real(self.count(lengths), kept)}


class LogMel(FilterBank):
    """Whisper's."""

    pads = True

    def __init__(self, extractor: Any) -> None:
        super().__init__(extractor, extractor.mel_filters.T)
        self.length, self.hop = extractor.n_samples, extractor.hop_length
        self.window = nn.Buffer(torch.hann_window(extractor.n_fft))

    def forward(self, audio: Tensor) -> dict[str, Tensor]:
        spectrum = torch.stft(audio, len(self.window), self.hop, window=self.window, return_complex=True)[..., :-1]
        decades = self._bands(spectrum).clamp(min=1e-10).log10()
        return {FEATURES: (torch.maximum(decades, decades.amax((1, 2), keepdim=True) - 8) + 4) / 4}


def _moments(features: Tensor, real: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The features less each band's mean over the real frames, and the bands' variances."""
    real, total = real[..., None], counts[..., None].float()
    centred = torch.where(real, features - torch.where(real, features, 0).sum(1, keepdim=True) / total, 0)
    return centred, centred.square().sum(1, keepdim=True) / (total - 1)


def trial_clip(samples: int, total: int) -> Tensor:
    """[1, total], with noise of a wavering level, and then padding."""
    noise = torch.randn(total, generator=torch.Generator().manual_seed(0)) * (torch.arange(total) / 900).sin() / 10
    return (noise + 0.01) * is_real(torch.tensor([[samples]]), total)


def is_close(got: Tensor, want: Tensor) -> bool:
    return got.shape == want.shape and bool((got - want).norm() <= _LARGEST_ERROR * want.norm())


def filter_bank(extractor: Any) -> FilterBank:
    extractor.dither = 0  # Random noise, which no package could repeat.
    for bank in _forms(extractor):
        total = bank.length or bank.rate
        with blaming("transformers cannot run its feature extractor"):
            want = next(iter(bank.wanted(clip := trial_clip(2 * total // 3, total)).values()))
        with suppress(RuntimeError):  # Its settings mean something else.
            got = bank(clip)
            kept = slice(int(got[MASK].sum()) if MASK in got else None)
            if is_close(got[FEATURES][:, kept], want[:, kept]):
                return bank
    raise UnsupportedError(
        f"its {type(extractor).__name__} computes a spectrogram of a form that is not supported. "
        "Load the model yourself and give the module to mil_lower.convert"
    )


def _forms(extractor: Any) -> Iterator[FilterBank]:
    """Those for which the extractor has the settings."""
    forms: list[Any] = [lambda own: Nemo(own, True), lambda own: Nemo(own, False), _Padded, _Stacked, LogMel]
    for form in forms:
        with suppress(AttributeError, TypeError):
            yield form(extractor)
