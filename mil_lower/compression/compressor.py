"""The steps from a model's float weights to calibrated codes, and to a record of what those cost."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from io import BufferedRandom
from typing import NamedTuple

from mil_lower.compression.budget import LADDER, Candidate, allot
from mil_lower.compression.calibration import calibrate
from mil_lower.compression.coding import encode, snr_of
from mil_lower.compression.data import DataSource, Model, Samples, TextAndPictures
from mil_lower.compression.layers import Layer
from mil_lower.compression.measuring import LossMeter
from mil_lower.compression.moments import Moments
from mil_lower.compression.record import UNCOMPRESSED, Compression, StoredLayer
from mil_lower.compression.running.language import reads_only_tokens
from mil_lower.compression.running.sessions import call_arguments
from mil_lower.compression.schemes import SCHEMES, form_of
from mil_lower.compression.selection import find_layers, frail_weights, named_weights, with_equal_weights_merged
from mil_lower.compression.text import Text
from mil_lower.compression.weights import Coded, CodeStore, stand_in, with_codes
from mil_lower.graph.evaluation import INPUT_ERRORS
from mil_lower.graph.function import Graph
from mil_lower.graph.weights import Weight

_TRIAL_WORK = 2.5e12  # Multiply-accumulates, for the sensitivities of all weights.
_TRIAL_SHARE = 4  # Their codes are calibrated on this part of the data.
_FINER_SHARE = 1 / 5  # Of all weights. Two more bits for those add a tenth to the size.
_NOT_RUN = "What compression cost is not known, since the model {}. Pass --inputs to have it calibrated and measured."


class Compressed(NamedTuple):
    graphs: dict[str, Graph]
    record: Compression


class Compressor:
    """Compresses `graphs`, the simplified functions of the `models`. `formats` always has one for each of `layers`."""

    def __init__(
        self,
        graphs: Mapping[str, Graph],
        models: Sequence[Model],
        uncompressed: Sequence[str],
        ios: int,
        float_bytes: int,
        scratch: BufferedRandom,
    ) -> None:
        # Simplifying merges nodes, so names are looked up in the source's graphs.
        spared = named_weights([graph for model in models for graph in model.source.functions.values()], uncompressed)
        self._graphs = with_equal_weights_merged(graphs, find_layers(graphs.values(), spared))
        self.layers = find_layers(self._graphs.values(), spared)
        self._models, self._ios, self._float_bytes, self._store = models, ios, float_bytes, CodeStore(scratch)
        widest = max((layer.weight.size // layer.channels for layer in self.layers), default=0)
        self._data_sources = [_data_source_for(model, self._graphs, widest) for model in models]

    def uniform(self, name: str) -> list[str]:
        """That format for each weight. But under palette4, a language model's frailest layers get 6 bits."""
        finer = set[Weight]()
        room = sum(layer.weight.size for layer in self.layers) * _FINER_SHARE if name == "palette4" else 0
        for weights in frail_weights(self.layers, self._graphs, [model.workflow for model in self._models]):
            if (size := sum(weight.size for weight in weights)) <= room:
                finer, room = finer | weights, room - size
        return ["palette6" if layer.weight in finer else name for layer in self.layers]

    def stand_in(self, formats: Sequence[str]) -> Compressed:
        """A quick dummy for measuring size. It takes as much room as the result of `compress`, or a little more."""
        pairs = list(zip(self.layers, formats, strict=True))
        coded = {x.weight: stand_in(x, form_of(x, name, self._ios), n) for n, (x, name) in enumerate(pairs)}
        stored = [StoredLayer(layer.name, name, self._size(layer, name), -100.1, 1.234e-05) for layer, name in pairs]
        return Compressed(with_codes(self._graphs, coded), Compression(None, None, layers=stored))

    def within(self, spare: int) -> list[str]:
        """The best formats that take up to `spare` bytes more than the smallest ones."""
        sizes = [{name: self._size(layer, name) for name in LADDER} for layer in self.layers]
        if sum(own[UNCOMPRESSED] - own[next(iter(LADDER))] for own in sizes) <= spare:
            return [UNCOMPRESSED] * len(sizes)
        return allot(list(map(Candidate, sizes, self._sensitivities)), spare)

    def compress(self, formats: Sequence[str]) -> Compressed:
        chosen = {x.weight: name for x, name in zip(self.layers, formats, strict=True) if name != UNCOMPRESSED}
        # Eight bits lose so little that generated inputs are not worth the wait.
        is_coarse = any(SCHEMES[name].bits < 8 for name in chosen.values())
        pairs = zip(self._data_sources, self._models, strict=True)
        data_sources = [one for one, model in pairs if is_coarse or (chosen and model.samples)]
        coded, snrs, sources = self._coded(chosen, data_sources, share=1)
        sensitivities = vars(self).get("_sensitivities", [None] * len(formats))  # Only a budget measures them.
        stored = []
        for layer, name, sensitivity in zip(self.layers, formats, sensitivities, strict=True):
            loss = sensitivity and float(f"{sensitivity * LADDER[name]:.4g}")
            stored.append(StoredLayer(layer.name, name, self._size(layer, name), snrs.get(layer.weight), loss))
        cost = self._cost(coded) if coded else Compression(None, None)
        factors = sum(one.form.factors for one in coded.values()) * self._float_bytes
        record = replace(cost, calibrated_on="; ".join(sources) or None, layers=stored, factor_bytes=factors)
        return Compressed(with_codes(self._graphs, coded), record)

    def _size(self, layer: Layer, name: str) -> int:
        if name == UNCOMPRESSED:
            return layer.weight.size * self._float_bytes
        return form_of(layer, name, self._ios).size(self._float_bytes)

    def _coded(
        self, formats: Mapping[Weight, str], data_sources: Sequence[DataSource], share: int
    ) -> tuple[dict[Weight, Coded], dict[Weight, float], list[str]]:
        """The codes, the SNR of each layer, and what they were calibrated on. A `share` above 1 makes a quick draft."""
        coded: dict[Weight, Coded] = {}
        snrs: dict[Weight, float] = {}

        def code(layer: Layer, moments: Moments | None) -> None:
            form = form_of(layer, formats[layer.weight], self._ios)
            matrix = layer.matrix_of(layer.weight)
            codes = encode(matrix, form, moments)
            snrs[layer.weight] = snr_of(codes, matrix, form, moments)
            coded[layer.weight] = self._store.put(layer, form, codes)

        layers = [layer for layer in self.layers if layer.weight in formats]
        try:
            bits = min((SCHEMES[name].bits for name in formats.values()), default=8)
            data = [found for one in data_sources if (found := one.calibration(bits)).runs]
            runs = [run for one in data for run in one.runs[: -(-len(one.runs) // share)]]
            calibrate(self._graphs, call_arguments(self._graphs, runs), layers, code)
        except INPUT_ERRORS:  # Generated inputs that the model does not take. `_cost` says so.
            data = []
            calibrate(self._graphs, {}, layers, code)
        return coded, snrs, [one.description for one in data]

    @cached_property
    def _sensitivities(self) -> list[float]:
        """The loss that each weight causes alone in the smallest format. One that cannot be tried gets the median."""
        first = next(iter(LADDER))
        coded, *_ = self._coded({layer.weight: first for layer in self.layers}, self._data_sources, _TRIAL_SHARE)
        swaps = {weight: one.numbers for weight, one in coded.items()}
        found: dict[Weight, float] = {}
        for model, data_source in zip(self._models, self._data_sources, strict=True):
            with suppress(*INPUT_ERRORS):
                # On average, half of the model lies after a weight.
                runs = data_source.trial(2 * _TRIAL_WORK / len(self.layers))
                for weight, distortion in LossMeter(model, self._graphs).sensitivities(runs, swaps).items():
                    found[weight] = found.get(weight, 0) + distortion
        usual = statistics.median(found.values()) if found else 1.0
        return [found.get(layer.weight, usual) for layer in self.layers]

    def _cost(self, coded: Mapping[Weight, Coded]) -> Compression:
        """What was measured on, the losses, and why some are missing."""
        swaps = {weight: one.numbers for weight, one in coded.items()}
        sources, losses, on_chats, notes = [], [], [], []
        for model, data_source in zip(self._models, self._data_sources, strict=True):
            prefix = f"{next(iter(model.signatures))}: " if len(self._models) > 1 else ""
            try:
                data = data_source.held_out
                found, chats = LossMeter(model, self._graphs).losses(data, swaps)
            except INPUT_ERRORS as error:
                notes.append(_NOT_RUN.format(f"does not take the generated inputs ({error})"))
                continue
            notes += [] if data.runs else [_NOT_RUN.format("is too large to run on generated inputs")]
            sources += [data.description] if data.runs else []
            losses += [replace(loss, name=prefix + loss.name) for loss in found]
            on_chats += [replace(loss, name=prefix + loss.name) for loss in chats]
        return Compression(None, "; ".join(sources) or None, losses, notes=notes, chats=on_chats)


def _data_source_for(model: Model, graphs: Mapping[str, Graph], widest: int) -> DataSource:
    source, workflow = model.source, model.workflow
    samples = Samples(source, graphs, model.signatures, model.samples)
    if not workflow.generate or not reads_only_tokens(workflow, graphs):
        return samples
    text = Text(source, workflow, workflow.generate, graphs, model.tokens, widest)
    if not workflow.sight:
        return text
    pictures = [steps for steps in model.samples if steps[0].function == workflow.sight.encoder]
    return TextAndPictures(text, replace(samples, given=pictures))
