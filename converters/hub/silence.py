"""Making a speech model give a clip that is padded with zeros the answer that it gives the clip alone.

transformers' own mask is not enough. It does not reach a group norm, an adapter, or a convolution that comes after
another layer. It is also built by a cumulative sum and a scatter, which the Neural Engine cannot run (rule N2).
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mil_lower.workflow.stages import Frames

_SURE = 16.0  # The blank's logit in a frame of padding, where the others have 0.


def real_lengths(audio: Tensor, least: int) -> Tensor:
    """For each row, as [batch, 1], its length without the zeros at its end. A row of only zeros is taken whole."""
    total = audio.shape[1]
    lengths = torch.where(audio != 0, torch.arange(1, total + 1), 0).amax(1, keepdim=True)
    return torch.where(lengths > 0, lengths.clamp(min=least), total)


def is_real(lengths: Tensor, total: int) -> Tensor:
    return torch.arange(total) < lengths


def blanked(rows: Tensor, counts: Tensor, blank: int | None) -> Tensor:
    """[batch, frames, width], with CTC's blank or else zeros after the real frames."""
    filler = 0.0 if blank is None else (torch.arange(rows.shape[2]) == blank) * _SURE
    return torch.where(is_real(counts, rows.shape[1])[..., None], rows, filler)


def strided_convolutions(model: Any) -> list[nn.Conv1d]:
    """Those that make frames of samples, in order. The encoder's own leave the number of frames as it is."""
    inner = set(model.base_model.encoder.modules()) if hasattr(model.base_model, "encoder") else set()
    return [module for module in model.modules() if isinstance(module, nn.Conv1d) and module not in inner]


def first_span(conv: nn.Conv1d) -> int:
    """How many steps a convolution needs for its first result."""
    return int(conv.dilation[0] * (conv.kernel_size[0] - 1) + 1 - 2 * int(conv.padding[0]))


def frames_after(convolutions: Iterable[nn.Conv1d]) -> Frames:
    span = step = 1
    for conv in convolutions:
        span, step = span + (first_span(conv) - 1) * step, step * conv.stride[0]
    return Frames(span, step)


class Masks:
    """Hooks for one call of a model, which follow each row's real length from layer to layer."""

    def __init__(self, model: Any, lengths: Tensor) -> None:
        self.lengths, self._model = lengths, model
        self._group = getattr(model.config, "squeeze_factor", 1)  # SEW's encoder works on groups of frames.
        self._factor = self._frames = lengths  # Set before a group norm, and before the encoder.
        self._row: Tensor | None = None  # Of the attention mask.

    @contextmanager
    def applied(self) -> Iterator[None]:
        model, encoder = self._model, self._model.base_model.encoder
        with ExitStack() as hooks, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Support for mismatched key_padding_mask")  # WavLM's, for any mask.

            def hook(module: nn.Module, before: Callable[..., Any] | None, after: Callable[..., Any] | None) -> None:
                if before:
                    hooks.enter_context(module.register_forward_pre_hook(before))
                if after:
                    hooks.enter_context(module.register_forward_hook(after))

            hooks.enter_context(encoder.register_forward_pre_hook(self._mask_attention, with_kwargs=True))
            for layer in getattr(encoder, "layers", ()):
                hooks.enter_context(layer.register_forward_pre_hook(self._one_row_of_mask, with_kwargs=True))
            if self._group > 1:  # A last group that is not whole still reaches the positions, and comes out as zeros.
                hook(encoder.pos_conv_embed, lambda *_: self._frames.transpose(1, 2), None)
                hook(encoder.upsample, None, self._ungrouped)
            for module in model.modules():
                if isinstance(module, nn.GroupNorm):
                    hook(module, self._before_norm, self._after_norm)
                elif isinstance(module, nn.Conv1d) and module.padding != (0,):
                    hook(module, lambda _, given: self._zeroed(given[0], self.lengths, 2), None)
            for conv in strided_convolutions(model):
                hook(conv, None, self._shorten)
            if hasattr(model, "projector"):  # A classifier's next step is a mean, which leaves one frame as it is.
                hook(model.projector, None, self._pooled)
            yield

    @property
    def _in_whole_groups(self) -> Tensor:
        return self.lengths // self._group * self._group if self._group > 1 else self.lengths

    @staticmethod
    def _zeroed(x: Tensor, lengths: Tensor, axis: int) -> Tensor:
        return torch.where(is_real(lengths, x.shape[axis]).unsqueeze(3 - axis), x, 0)

    def _shorten(self, conv: nn.Conv1d, given: Any, result: Tensor) -> None:
        self.lengths = (self.lengths - first_span(conv)) // conv.stride[0] + 1

    def _before_norm(self, norm: nn.GroupNorm, given: tuple[Tensor]) -> Tensor:
        """Gives each whole channel the variance of its real part, so that the fused norm is off only by a factor."""
        real = is_real(self.lengths, (x := given[0]).shape[2])[:, None].to(x.dtype)
        self._factor = real.mean(2, keepdim=True).sqrt()
        # A long sum stays in fp32 (rule B21), and with it the first convolution. So the samples are never rounded.
        mean = (x * real).sum(2, keepdim=True) / self.lengths[..., None]
        return (x - mean) * (real / self._factor)

    def _after_norm(self, norm: nn.GroupNorm, given: Any, x: Tensor) -> Tensor:
        return x * self._factor + norm.bias[:, None] * (1 - self._factor)

    def _mask_attention(self, encoder: nn.Module, given: tuple[Tensor], named: dict[str, Any]) -> Any:
        self._frames = frames = given[0]
        mask = is_real(self._in_whole_groups, frames.shape[1])
        return (frames.clone(),), named | {"attention_mask": mask}  # The encoder writes zeros into its input.

    def _one_row_of_mask(self, layer: nn.Module, given: tuple[Tensor], named: dict[str, Any]) -> Any:
        """transformers gives each query a row of its own by a gather, which would leave the Neural Engine."""
        if (mask := named.get("attention_mask")) is None or mask.ndim != 4:
            return None
        if self._row is None:
            real = is_real(self._in_whole_groups // self._group, given[0].shape[1])[:, None, None]
            self._row = real if mask.dtype == torch.bool else torch.where(real, 0.0, torch.finfo(mask.dtype).min)
        return given, named | {"attention_mask": self._row}

    def _ungrouped(self, upsample: nn.Module, given: Any, x: Tensor) -> Tensor:
        """transformers would pad under an `if`, which a trace cannot follow for all lengths."""
        x = nn.functional.pad(x, (0, 0, 0, self._frames.shape[1] - x.shape[1]))
        return self._zeroed(x, self._in_whole_groups, 1)

    def _pooled(self, projector: nn.Module, given: Any, x: Tensor) -> Tensor:
        share = is_real(self.lengths, x.shape[1])[..., None].to(x.dtype).mean(1, keepdim=True)
        return self._zeroed(x, self.lengths, 1).mean(1, keepdim=True) / share
