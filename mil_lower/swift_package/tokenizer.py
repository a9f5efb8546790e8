"""A tokenizer as swift-transformers 1.3.3 wants it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from mil_lower.converters.checkpoint.files import GENERATION_CONFIG, TOKENIZER, parse_json
from mil_lower.converters.checkpoint.tokenizer_config import needed_settings, without_credentials
from mil_lower.converters.checkpoint.tokenizer_files import CHAT_TEMPLATE, TOKENIZER_CONFIG, parse_tokenizer
from mil_lower.generation.text import Tokenizer
from mil_lower.graph.errors import InvalidError

# It chooses the algorithm by the config's class, and knows few. Each of these does nothing but name an algorithm.
_CLASSES = {"BPE": "PreTrainedTokenizer", "Unigram": "T5Tokenizer", "WordPiece": "BertTokenizer"}
# By stage, the steps that it has besides Sequence. At any other it ends the app.
_STEPS = {
    "normalizer": "Prepend Replace Lowercase NFD NFC NFKD NFKC BertNormalizer Precompiled StripAccents Strip",
    "pre_tokenizer": "ByteLevel Punctuation Digits Split Whitespace WhitespaceSplit Metaspace BertPreTokenizer",
    "post_processor": "TemplateProcessing ByteLevel RobertaProcessing BertProcessing",
    "decoder": "ByteLevel Replace ByteFallback Fuse Strip Metaspace WordPiece",
}
_WORD_STEPS = ["NFC", "Replace", "Lowercase", "Split", "ByteLevel"]


@dataclass
class SwiftTokenizer:
    files: dict[str, bytes]
    obstacle: str | None = None  # Why swift-transformers cannot load it.
    letter: int | None = None  # If there are byte tokens, the token of a letter, which is decoded after them.


def for_swift(stored: Mapping[str, bytes]) -> SwiftTokenizer:
    files = {TOKENIZER_CONFIG: b"{}"} | {name: data for name, data in stored.items() if name != GENERATION_CONFIG}
    config = parse_json(files[TOKENIZER_CONFIG], TOKENIZER_CONFIG)
    template = files.get(CHAT_TEMPLATE)
    files = without_credentials(files | {TOKENIZER_CONFIG: needed_settings(config, template)}, config, template)
    if TOKENIZER not in files:
        return SwiftTokenizer(files, f"the model has no {TOKENIZER}")
    tokenizer = parse_tokenizer(files[TOKENIZER])
    layout = json.loads(tokenizer.to_str())  # Older files leave out the types.
    algorithm, steps = layout["model"]["type"], {stage: list(_steps(layout[stage])) for stage in _STEPS}
    missing = list(_lacking(layout["model"]))
    missing += [f"{step} {stage}" for stage in steps for step in steps[stage] if step not in _STEPS[stage].split()]
    if missing:
        return SwiftTokenizer(files, f"swift-transformers has no {missing[0]}")
    # Tidying spaces, which it does by default, would change text that has already been streamed.
    settings = {"tokenizer_class": _CLASSES[algorithm], "clean_up_tokenization_spaces": False}
    if algorithm == "WordPiece":  # Its model would lower every text and split Chinese, whatever the normalizer does.
        settings |= {"do_lower_case": False, "handle_chinese_chars": False}
    if "RobertaProcessing" in steps["post_processor"]:
        # That adds its tokens even when asked not to. For one text, BERT's step adds the same ones.
        layout["post_processor"] = json.loads(
            json.dumps(layout["post_processor"]).replace('"RobertaProcessing"', '"BertProcessing"')
        )
        files[TOKENIZER] = json.dumps(layout, ensure_ascii=False).encode()
    files[TOKENIZER_CONFIG] = json.dumps(json.loads(files[TOKENIZER_CONFIG]) | settings, indent=2).encode()
    return SwiftTokenizer(files, letter=tokenizer.token_to_id("a") if "ByteFallback" in steps["decoder"] else None)


def word_tokenizer(stored: Mapping[str, bytes]) -> bytes | None:
    """What the library's own `WordTokenizer` reads, for a tokenizer with the steps of CLIP's."""
    if TOKENIZER not in stored:
        return None
    layout = json.loads((tokenizer := parse_tokenizer(stored[TOKENIZER])).to_str())
    model, steps = layout["model"], [*_steps(layout["normalizer"]), *_steps(layout["pre_tokenizer"])]
    if steps != _WORD_STEPS or not model.get("end_of_word_suffix") or model["continuing_subword_prefix"]:
        return None
    if not (split := layout["pre_tokenizer"]["pretokenizers"][0])["invert"] or "Regex" not in split["pattern"]:
        return None
    ids = tokenizer.get_vocab()
    found = {
        "pattern": split["pattern"]["Regex"],
        "spellings": [tokenizer.id_to_token(token) or "" for token in range(max(ids.values()) + 1)],
        "merges": [[ids[first], ids[second], ids[first + second]] for first, second in model["merges"]],
        "added": [token["id"] for token in layout["added_tokens"]],
    }
    return json.dumps(found, separators=(",", ":")).encode()


def tokenizer_facts(tokenizer: Tokenizer) -> dict[str, Any]:
    """What Swift needs to make pairs and to find each token in its text, neither of which swift-transformers does."""
    ported, layout = for_swift(tokenizer.files), tokenizer.files.get(TOKENIZER)
    stages = json.loads(parse_tokenizer(layout).to_str()) if layout else {}
    model = stages.get("model", {})
    try:
        rows, words = [tokenizer.tokens("a"), tokenizer.tokens("a", "a")], tokenizer.tokens("a a", None, False)
    except InvalidError:  # A vocabulary with no letters, and no token for what it lacks.
        rows, words = [[], []], []
    # The tokens of one text make one slot.
    slots = [[list(run) for _, run in groupby(row, lambda token: token.text)] for row in rows]
    templates = [
        [token._asdict() for run in row for token in (run if run[0].text is None else run[:1])] for row in slots
    ]
    spelling = {
        "is_byte_level": "ByteLevel" in _steps(stages.get("pre_tokenizer")),
        "prefix": model.get("continuing_subword_prefix") or None,
        "suffix": model.get("end_of_word_suffix") or None,
        "unknown": tokenizer.id_of(model["unk_token"]) if model.get("unk_token") else model.get("unk_id"),
        "takes_space": any(token.start <= 1 < token.end for token in words),
    }
    special = [token["id"] for token in stages.get("added_tokens", ()) if token["special"]]
    facts = {"is_portable": not ported.obstacle, "letter": ported.letter, "special": special}
    return facts | {"templates": templates, "spelling": spelling}


def _lacking(model: dict[str, Any]) -> Iterator[str]:
    """It would load some of these, and then give other ids or end the app."""
    marks = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
    if model["type"] not in _CLASSES:
        yield f"{model['type']} model"
    elif model["type"] == "BPE" and any(marks):
        yield f"BPE model that marks tokens with {marks[0] or marks[1]}"
    elif model["type"] == "WordPiece" and (marks[0], model["unk_token"]) != ("##", "[UNK]"):
        yield f"WordPiece model with {marks[0]} and {model['unk_token']}"


def _steps(stage: Any) -> Iterator[str]:
    if stage is not None and stage["type"] == "Sequence":
        for step in next(value for value in stage.values() if isinstance(value, list)):
            yield from _steps(step)
    elif stage is not None:
        yield stage["type"]
