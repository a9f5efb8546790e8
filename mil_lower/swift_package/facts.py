"""Facts.swift: the constants by which the Swift sources, which are the same for every model, know this one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from mil_lower.generation.sampling import Sampling
from mil_lower.package.swift import literal
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.rules import TokenRules
from mil_lower.workflow.stages import PADDING, Generate, Reader
from mil_lower.workflow.text import Text
from mil_lower.workflow.windows import word_tokens


class Fact(NamedTuple):
    name: str
    type: str
    value: Any


class _Choice(NamedTuple):
    """Swift's struct of this name."""

    function: str
    lastPosition: int
    slots: int


def facts_source(facts: Iterable[Fact]) -> str:
    lines = [f"    static let {fact.name}: {fact.type} = {_spelled(fact.value)}" for fact in facts]
    return "\n".join(["/// What mil-lower recorded of the model.", "enum Facts {", *lines, "}", ""])


def sampling_fact(stored: Mapping[str, Any]) -> Fact:
    """`stored` is the checkpoint's generation_config.json."""
    sampling = Sampling.of(stored) if stored.get("do_sample") else Sampling(temperature=0)
    return Fact("recommended", "Sampling", sampling)


def workflow_facts(workflow: Workflow, stage: Generate, source_length: int) -> list[Fact]:
    """`source_length` is the most tokens or samples that an encoder takes."""

    def choices(functions: list[Reader]) -> list[_Choice]:
        return [_Choice(f.name, stage.last_position(f), f.reach or stage.context) for f in functions]

    facts = [
        Fact("vocabularySize", "Int", stage.vocab_size),
        Fact("context", "Int", stage.context),
        Fact("endTokens", "[Int]", stage.end_tokens),
        Fact("rules", "TokenRules", stage.rules),
        Fact("hasState", "Bool", not any(memory.output for memory in workflow.memories.values())),
        Fact("cacheShape", "[Int]", next((one.shape for one in workflow.memories.values() if one.appends), [])),
    ]
    if not workflow.calls:
        return [
            *facts,
            Fact("chunk", "Int", stage.chunk),
            Fact("isRecurrent", "Bool", stage.recurrent),
            Fact("padding", "Int", PADDING if stage.recurrent else 0),
            Fact("fillFunctions", "[Choice]", choices(stage.by_cost(stage.chunk, logits=False))),
            Fact("decodeFunctions", "[Choice]", choices(stage.by_cost(1, logits=True))),
        ]
    facts += [Fact("sourceLength", "Int", source_length), Fact("startToken", "Int", stage.start[0])]
    for text in workflow.media(Text).values():
        facts += [Fact("padding", "Int", text.pad), Fact("sourceVocabularySize", "Int", text.vocab_size)]
    facts += [Fact("sampleRate", "Int", audio.rate) for audio in workflow.media(Audio).values()]
    if workflow.windows and (timestamps := workflow.windows.timestamps):
        facts += [
            Fact("wordTokens", "Int", word_tokens(workflow)),
            Fact("noTimestampsToken", "Int", timestamps.off),
            Fact("timestampSamples", "Int", timestamps.samples),
            Fact("latestStart", "Int?", timestamps.latest_start),
            Fact("taskToken", "Int?", next(iter(stage.start[1:]), None)),
            Fact("language", "String?", stage.language),
            Fact("languages", "[String: Int]", stage.languages),
        ]
    return facts


def _spelled(value: Any) -> str:
    """The values come from a package's metadata, so whatever is not a number is written as a string literal."""
    if value is None:
        return "nil"
    if isinstance(value, bool | int | float):
        return repr(value).lower()
    if isinstance(value, _Choice):
        return f"Choice({', '.join(f'{name}: {_spelled(item)}' for name, item in value._asdict().items())})"
    if isinstance(value, TokenRules):
        return _made("TokenRules", asdict(value))
    if isinstance(value, Sampling):
        return _made("Sampling", asdict(value) | {"seed": None})
    if isinstance(value, tuple):
        return f"({', '.join(map(_spelled, value))})"
    if isinstance(value, dict):
        return _listed([f"{_spelled(key)}: {_spelled(item)}" for key, item in value.items()]) if value else "[:]"
    return _listed(list(map(_spelled, value))) if isinstance(value, list) else literal(str(value))


def _made(struct: str, fields: Mapping[str, Any]) -> str:
    """Swift's struct has the fields of Python's class, in camel case."""
    labels = [re.sub("_(.)", lambda found: found[1].upper(), name) for name in fields]
    lines = [f"        {label}: {_spelled(item)}" for label, item in zip(labels, fields.values(), strict=True)]
    return f"{struct}(\n" + ",\n".join(lines) + "\n    )"


def _listed(items: list[str], width: int = 70) -> str:
    if len(line := ", ".join(items)) <= width:
        return f"[{line}]"
    count = max(1, 110 // (max(map(len, items)) + 2))
    rows = [", ".join(items[at : at + count]) for at in range(0, len(items), count)]
    return "[\n" + "".join(f"        {row},\n" for row in rows) + "    ]"
