"""Models that take pictures in their prompt. The package has a decoder's functions, `encode` and `look`."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mil_lower.converters.checkpoint.facts import CHUNK, DEFAULT_CONTEXT, dim_count, token_count
from mil_lower.converters.checkpoint.tokenizer_files import with_tokenizer_files
from mil_lower.converters.hub.caching.caches import NotingCache
from mil_lower.converters.hub.caching.checkpoint import Checkpoint
from mil_lower.converters.hub.families.decoders import Eyes, trace_decoder, with_decoder_notes
from mil_lower.converters.hub.loading import blaming
from mil_lower.converters.hub.reference import relative_errors
from mil_lower.converters.hub.seeing.prompting import Batch, Prompter
from mil_lower.converters.hub.seeing.tower import Tower
from mil_lower.converters.hub.seeing.views import PICTURE_TOKENS, View, Views
from mil_lower.converters.hub.seeing.wiring import Wiring
from mil_lower.converters.hub.senses import TEXT_ALONE
from mil_lower.converters.hub.tasks import GENERATION
from mil_lower.converters.recording import Recorder
from mil_lower.converters.reference import GraphReference, Step
from mil_lower.converters.source import Request, Source
from mil_lower.graph.errors import Error, InvalidError, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import FLOAT32
from mil_lower.workflow.sight import FEATURES, PIXELS, POSITIONS, Encoded, Shown, Sight
from mil_lower.workflow.stages import LOGITS, Reader

_ROOM = 512  # By default, the context has so many tokens beside two of the largest pictures.
_LARGEST_ERROR = 0.002  # Relative. Both sides compute in fp32, and a wrong detail of a picture may change little.
_WHOLE_TEXT = 2 * CHUNK  # The room for text in a prompt that one call must read.


def read_vision_language(checkpoint: Checkpoint, request: Request) -> Source:
    request.refuse_shapes([PICTURE_TOKENS])
    tokens = dim_count(request, PICTURE_TOKENS, None, 0) or None
    try:
        with blaming("transformers cannot prepare its inputs"):
            NotingCache(checkpoint.config)  # It refuses some before their weights are downloaded.
            prompter = Prompter(checkpoint.files, checkpoint.config)
            views = Views(prompter, tokens, min(request.context or checkpoint.positions, checkpoint.positions) // 2)
    except Error as error:
        raise _refusal(checkpoint, error) from error
    model = checkpoint.load()
    fault: Error = UnsupportedError(f"an image input cannot do what its {prompter.name} does")
    for view in views:
        try:
            with blaming("its encoder cannot be told from its text model"):
                trial = _Trial(model, prompter, view)
            break
        except Error as error:
            fault = error
    else:
        raise _refusal(checkpoint, fault) from fault
    if tokens and not view.dims:
        raise InvalidError(f"--dim {PICTURE_TOKENS} does not apply, since its processor sets how many a picture has")
    roomy = 1 << (2 * view.most_tokens + _ROOM - 1).bit_length()
    context = token_count(request.context, checkpoint.positions, max(roomy, DEFAULT_CONTEXT))
    if context < (least := max(len(trial.ids), view.most_tokens + 1)):
        raise InvalidError(f"--context is {context}, but a question about a picture may take {least} tokens: raise it")
    try:
        source = trace_decoder(trial.wiring.writer, checkpoint.files, request, context, eyes=trial.eyes(context))
        trial.check(source)
    except Error as error:
        raise _refusal(checkpoint, error) from error
    source.workflow.inputs[PIXELS], source.presets.images[PIXELS] = view.framing, view.settings
    checkpoint.notes.append(f"A picture takes up to {view.most_tokens} of the context's {context} tokens (--context).")
    checkpoint.notes += [f"Warning: its {prompter.name} {note}." for note in (view.note, trial.note) if note]
    source = with_decoder_notes(replace(source, default_dims=view.dims), model, checkpoint)
    return with_tokenizer_files(source, checkpoint.files, prompter.tokenizer)


def _refusal(checkpoint: Checkpoint, error: Error) -> Error:
    kind, advice = checkpoint.config.model_type, TEXT_ALONE.format(GENERATION)
    return UnsupportedError(f"'{kind}' cannot be converted with its pictures: {error}\n{advice}")


class _Trial:
    """One question about one picture, as transformers answers it. Making one raises unless the encoder agrees."""

    def __init__(self, model: Any, prompter: Prompter, view: View) -> None:
        questions = [prompter.question([view.trial], as_chat, **view.keywords) for as_chat in (False, True)]
        (text, batch), sight = questions[1], view.sight
        self.wiring = wiring = Wiring(model, batch, sight.token)
        sight = replace(sight, is_whole=wiring.is_whole, has_whole_prompt=wiring.has_whole_prompt)
        if wiring.is_whole and sight.tiling and not sight.has_sheet:
            raise UnsupportedError("a picture's tokens see each other, and the number of its tiles varies")
        if wiring.positions is not None:
            own = wiring.positions[:, batch["input_ids"][0] == sight.token]
            grid = (own.amax(1) - own.amin(1) + 1).tolist()[:0:-1]
            sight = replace(sight, has_grid_positions=True, grid=None if sight.tiling else grid)
        self._tower = Tower(model, view, wiring)
        self._graph = self._tower.graph()
        picture = self._encoded(view, sight, batch)
        if picture.features.shape != wiring.features.shape:
            raise UnsupportedError(
                f"its encoder gives {len(picture.features)} vectors for {len(wiring.features)} tokens"
            )
        if (error := np.median(relative_errors(picture.features, wiring.features.numpy()))) > _LARGEST_ERROR:
            raise UnsupportedError(f"with an input of fixed size, a picture's features are off by {error:.1%}")

        def ids_of(text: str, special: bool, count: int = 1) -> tuple[list[int], list[Shown]]:
            return sight.prompt(text, [picture] * count, partial(prompter.tokenizer.encode, add_special_tokens=special))

        flags = [
            next((flag for flag in (True, False) if ids_of(own, flag)[0] == want["input_ids"][0].tolist()), None)
            for own, want in questions
        ]
        if flags[1] is None:
            raise UnsupportedError(f"its {prompter.name} does more to a prompt than write a text for each picture")
        self.ids, self._shown = ids_of(text, flags[1])
        specials = {"text_gets_special_tokens": flags[0] is not False, "chat_gets_special_tokens": flags[1]}
        self._sight = replace(sight, **specials)  # type: ignore[arg-type]
        positions = sight.positions(self._shown, 0, len(self.ids)).get(POSITIONS)
        if wiring.positions is not None and not np.array_equal(wiring.positions.numpy(), np.asarray(positions)):
            raise UnsupportedError("it gives a picture's tokens positions in a way of its own")
        places = self._shown[0].places
        self._span = (
            view.most_tokens + (places[-1] + 1 - places[0] - len(places)) + _WHOLE_TEXT * sight.has_whole_prompt
        )
        self.note = "has a rule of its own for several pictures in a prompt. The package reads each as if it were alone"
        with suppress(Error):
            text, batch = prompter.question([view.trial] * 2, True, **view.keywords)
            self.note = "" if ids_of(text, flags[1], 2)[0] == batch["input_ids"][0].tolist() else self.note

    def _encoded(self, view: View, sight: Sight, batch: Batch) -> Encoded:
        """Tiles are the processor's own, whose resizing may round a little differently."""
        calls, grid = sight.calls(view.trial, view.framing, view.size)
        mean, std = (np.reshape(view.settings[name], (3, 1, 1)) for name in ("mean", "std"))
        pixels = [((np.asarray(call[PIXELS]).transpose(2, 0, 1) / 255 - mean) / std).astype(FLOAT32) for call in calls]
        if view.arrange.sources is None:
            pixels = list(batch[view.key].numpy().reshape(-1, *pixels[0].shape))
        steps = [Step("", sight.encoder, call | {PIXELS: x[None]}) for call, x in zip(calls, pixels, strict=True)]
        with np.errstate(all="ignore"):
            found = GraphReference({sight.encoder: self._graph}).run(steps)
            return sight.encoded([outputs[FEATURES] for outputs in found], grid, view.trial.size)

    def eyes(self, context: int) -> Eyes:
        look = Reader("look", min(max(self._span * self._sight.is_whole, CHUNK), context), logits=False, looks=True)
        return Eyes(self._sight, look, self._graph, self._tower.run, self.wiring.showing)

    def check(self, source: Source) -> None:
        """The package's functions must give transformers' scores for the text after the picture."""
        recorder = Recorder(source.workflow, source.functions, "")
        interpreter, after = recorder.interpreter, min(self._shown[0].span.stop, len(self.ids) - 1)
        interpreter.show(self._shown)
        interpreter.read_before_last(self.ids if self._sight.has_whole_prompt else self.ids[: after + 1])
        interpreter.read(self.ids, len(self.ids), interpreter.stage.functions[0])
        graphs: dict[str, Graph] = source.functions
        with np.errstate(all="ignore"):
            rows = [found[LOGITS][0] for found in GraphReference(graphs).run(recorder.steps) if LOGITS in found]
        errors = relative_errors(np.concatenate(rows), self.wiring.logits[0, after:].numpy())
        if not (error := np.median(errors)) <= _LARGEST_ERROR:
            raise UnsupportedError(f"with a cache of fixed size, its logits after a picture are off by {error:.1%}")
