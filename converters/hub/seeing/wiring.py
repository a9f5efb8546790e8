"""How a picture reaches the text model. We watch one run of the whole model, and then do the same from outside.

A picture's vectors take the place of its tokens' embeddings. Some models add more to them after their first layers,
let them see each other, or give them positions with a row and a column.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from mil_lower.converters.hub.loading import blaming
from mil_lower.converters.torch_import.eval_mode import evaluating
from mil_lower.graph.errors import UnsupportedError
from mil_lower.workflow.sight import FEATURES, LEFT, PIXELS, POSITIONS

_EMBEDDINGS, _MASK = "inputs_embeds", "attention_mask"


class Wiring:
    def __init__(self, model: Any, batch: Mapping[str, Any], token: int) -> None:
        self._model, self._text = model, model.get_decoder()
        pixels = inspect.signature(model.forward).parameters.get(PIXELS)
        self.writer = self._text if pixels and pixels.default is pixels.empty else model  # It runs on tokens alone.
        lists = [part for part in self._text.modules() if isinstance(part, nn.ModuleList)]
        self._layers = max(lists, key=lambda part: sum(map(Tensor.numel, part.parameters())), default=nn.ModuleList())
        # What reads the output of each layer.
        self._readers = [*self._layers[1:], *([self._text.norm] if hasattr(self._text, "norm") else [])]
        self._places = (batch["input_ids"][0] == token).nonzero()[:, 0]
        self._given: dict[str, Any] = {}  # To the text model.
        self._output: Any = None  # Of the text model, for its last token.
        self._added: dict[int, Tensor] = {}  # By the layer after which it is added.
        self._whole: list[nn.Module] = []  # The layers in which a picture's tokens see the later ones.
        self.has_whole_prompt = False  # They see the text after them too.
        with blaming("transformers cannot run it on a picture"), evaluating(model), self._watching():
            self.logits: Tensor = model(**batch, use_cache=False).logits
        if not isinstance(embeddings := self._given.get(_EMBEDDINGS), Tensor) or not len(self._places):
            raise UnsupportedError("its text model is not given a picture as the embeddings of tokens")
        self._width = embeddings.shape[-1]
        self.features = torch.cat([embeddings[0, self._places], *self._added.values()], -1)
        positions = self._given.get(POSITIONS)
        self._axes = len(positions) if isinstance(positions, Tensor) and positions.ndim == 3 else 0
        # Of all tokens, as [3, tokens].
        self.positions: Tensor | None = self._given[POSITIONS][-3:, 0] if self._axes else None

    @property
    def is_whole(self) -> bool:
        return bool(self._whole)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        last: list[Tensor] = []

        def note_output(layer: Any, args: Any, output: Any) -> None:
            last[:] = [(output[0] if isinstance(output, tuple) else output).clone()]

        def note_input(number: int, reader: Any, args: Any, kwargs: Any) -> None:
            if last and (hidden := _hidden(args, kwargs)).shape == last[0].shape and hidden.ndim == 3:
                moved = (change := (hidden - last[0])[0]).any(-1)
                if moved.any() and moved.sum() == moved[self._places].sum():
                    self._added[number] = change[self._places]

        def note_mask(layer: Any, args: Any, kwargs: Any) -> None:
            if isinstance(mask := kwargs.get(_MASK), Tensor) and mask.ndim == 4 and len(self._places) > 1:
                self._whole += [layer] if mask[0, 0, self._places[0], self._places[1]] == 0 else []
                self.has_whole_prompt |= bool(mask[0, 0, self._places[0], -1] == 0)

        def note_end(part: Any, args: Any, output: Any) -> None:
            name = "logits" if "logits" in output else "last_hidden_state"
            self._output = type(output)(**{name: output[name][:, -1:]})

        with ExitStack() as undo:
            undo.enter_context(self._text.register_forward_hook(note_end))
            undo.enter_context(_before(self._text, lambda part, args, kwargs: self._given.update(kwargs)))
            for number, reader in enumerate(self._readers):
                undo.enter_context(_before(reader, partial(note_input, number)))
            for layer in self._layers:
                undo.enter_context(_before(layer, note_mask))
                undo.enter_context(layer.register_forward_hook(note_output))
            yield

    def encode(self, batch: Mapping[str, Any]) -> Tensor:
        """The features of a batch that has only a picture's tokens. The text model's layers are left out."""
        found: list[Tensor] = []

        def nothing(*args: Any, **kwargs: Any) -> Tensor:
            return torch.zeros_like(_hidden(args, kwargs))

        with ExitStack() as undo:
            undo.enter_context(_before(self._text, lambda part, args, kwargs: found.append(kwargs[_EMBEDDINGS])))
            for number in self._added:
                undo.enter_context(_before(self._readers[number], lambda part, *given: found.append(_hidden(*given))))
            for part in self._layers if self._added else [self._text]:
                undo.enter_context(mock.patch.object(part, "forward", nothing if self._added else lambda **_: None))
            undo.enter_context(self._text.register_forward_hook(lambda *_: self._output))
            self._model(**batch, use_cache=False)
        return torch.cat(found, -1)

    @contextmanager
    def showing(self, inputs: Mapping[str, Tensor], start: Tensor | int = 0) -> Iterator[None]:
        """Within it, a call of the model on tokens alone gets these inputs of a function. Its first is at `start`."""
        left = inputs.get(LEFT)
        pieces = iter(() if left is None else inputs[FEATURES].split(self._width, -1))

        def enter(embeddings: Tensor | None, part: Any, args: Any, kwargs: Any) -> Any:
            if left is not None and embeddings is not None:
                if kwargs.get(_EMBEDDINGS) is None:
                    kwargs[_EMBEDDINGS] = part.get_input_embeddings()(kwargs.pop("input_ids"))
                kwargs[_EMBEDDINGS] = torch.where(left[..., None] > 0, embeddings, kwargs[_EMBEDDINGS])
            if self._axes:  # A fourth axis has the plain positions.
                grid = inputs[POSITIONS][:, None].long()
                plain = (torch.arange(grid.shape[-1]) + start).expand(self._axes - 3, 1, -1)
                kwargs[POSITIONS] = torch.cat([plain, grid]) if len(plain) else grid
            return args, kwargs

        def add(piece: Tensor, reader: Any, args: Any, kwargs: Any) -> Any:
            hidden = _hidden(args, kwargs) + piece  # It is zero for text.
            return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})

        def unmask(layer: Any, args: Any, kwargs: Any) -> Any:
            assert left is not None
            count, slots = kwargs[_MASK].shape[-2:]
            ahead = torch.arange(slots) - (torch.arange(count) + start)[:, None]
            return args, kwargs | {_MASK: torch.where((ahead >= 0) & (ahead < left.abs().mT), 0.0, kwargs[_MASK])}

        with ExitStack() as undo:
            undo.enter_context(_before(self._text, partial(enter, next(pieces, None))))
            for number, piece in zip(self._added, pieces, strict=False):
                undo.enter_context(_before(self._readers[number], partial(add, piece)))
            for layer in self._whole if left is not None else ():
                undo.enter_context(_before(layer, unmask))
            yield


def _before(part: nn.Module, hook: Any) -> Any:
    return part.register_forward_pre_hook(hook, with_kwargs=True)


def _hidden(args: Any, kwargs: Any) -> Tensor:
    hidden: Tensor = args[0] if args else kwargs["hidden_states"]
    return hidden
