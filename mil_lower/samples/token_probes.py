"""Probes for a language model, whose functions are called in turn on the tokens of a text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from mil_lower.comparison.judging import Demand
from mil_lower.converters.decoder import Decoder
from mil_lower.converters.encoder_decoder import EncoderDecoder
from mil_lower.converters.reference import Step
from mil_lower.converters.source import Source
from mil_lower.samples.encoder_runs import closing_run, excerpt_run, generated_runs
from mil_lower.samples.generating import Style, tokens
from mil_lower.samples.probes import BUDGET, Draft, Prober

_END = "the end of the context"


class DecoderProber(Prober):
    def __init__(self, source: Source, decoder: Decoder) -> None:
        super().__init__(source)
        self._decoder = decoder

    def _generated(self, more: int) -> Iterator[Draft]:
        decoder, graphs, tokenizer = self._decoder, self._source.functions, self._source.hints.tokenizer
        name, rng = "text" if tokenizer else "frequent tokens", np.random.default_rng(0)

        def prompt(label: str, style: Style) -> list[Step]:
            ids = tokens(style, decoder.probe_length, decoder.vocab_size, tokenizer, rng)
            return list(_labelled(label, decoder.steps({"input_ids": ids}, graphs)))

        yield Draft(name, first := prompt(name, Style()), Demand.FULL)
        each = self._load("prefill", {}).work
        if decoder.context > decoder.probe_length:
            ids = tokens(Style(excerpt=(0, 1)), decoder.context, decoder.vocab_size, tokenizer, rng).tolist()
            skips = each * decoder.context / decoder.chunk > BUDGET and decoder.context > 4 * decoder.chunk
            yield Draft(_END, _labelled(_END, decoder.closing_steps(ids, graphs, skips)), Demand.FULL, skips=skips)
        for steps in decoder.other_runs(first[0], graphs):
            yield Draft(name, _labelled(name, steps), Demand.FULL, repeats=True)
        yield Draft("special tokens", prompt("special tokens", Style(tokens="special")), Demand.ROUGH, each)

    def _excerpt(self, style: Style, seed: int) -> Draft:
        decoder, rng = self._decoder, np.random.default_rng(seed)
        ids = tokens(style, decoder.probe_length, decoder.vocab_size, self._source.hints.tokenizer, rng)
        return Draft("text", decoder.steps({"input_ids": ids}, self._source.functions), Demand.FULL)


class EncoderDecoderProber(Prober):
    def __init__(self, source: Source, facts: EncoderDecoder) -> None:
        super().__init__(source)
        self._facts = facts

    def _generated(self, more: int) -> Iterator[Draft]:
        facts = self._facts
        for number, (label, steps, demand) in enumerate(generated_runs(self._source, facts)):
            yield Draft(
                label, steps, demand, sum(self._load(step.function, {}).work for step in steps) if number else 0
            )
        skips = facts.context > facts.probe_length + facts.chunk
        yield Draft(_END, closing_run(self._source, facts, _END), Demand.FULL, skips=skips)

    def _excerpt(self, style: Style, seed: int) -> Draft:
        return Draft(*excerpt_run(self._source, self._facts, style, seed), Demand.FULL)


def _labelled(label: str, steps: Iterable[Step]) -> Iterator[Step]:
    return (replace(step, label=f"{label}, {step.label}") for step in steps)
