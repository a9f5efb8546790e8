"""What may leave a checkpoint's tokenizer_config.json for a package, and so for an app.

transformers saves there every argument that a tokenizer was ever loaded with, such as paths and access tokens.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_SETTINGS = (
    # swift-transformers reads these.
    *("tokenizer_class", "clean_up_tokenization_spaces", "model_max_length", "add_bos_token", "add_eos_token"),
    *("legacy", "fuse_unk", "do_lower_case", "handle_chinese_chars"),
    # transformers needs these too, to build the same tokenizer from the package's folder.
    *("add_prefix_space", "trim_offsets", "strip_accents", "tokenize_chinese_chars", "split_special_tokens"),
    *("extra_ids", "padding_side", "truncation_side", "src_lang", "tgt_lang", "legacy_behaviour", "language", "task"),
)
_CREDENTIAL = re.compile(r"(?=.*[\d_])[A-Za-z0-9][\w.+/=-]{7,}")  # A model's own tokens have brackets, or are words.


def needed_settings(config: Mapping[str, Any], template: bytes | None, arguments: Collection[str] = ()) -> bytes:
    """The JSON of the keys that are needed, with the tokens that the chat `template` names and further `arguments`."""
    extra = config.get("extra_special_tokens")
    named = {**config, **(extra if isinstance(extra, dict) else {})}
    used = [name for name in re.findall(r"\w+_token\b", (template or b"").decode(errors="replace")) if name in named]
    kept = {name: config[name] for name in (*_SETTINGS, *arguments) if _is_plain(config.get(name, {}))}
    kept |= {name: _token(named[name]) for name in (*_TOKENS, *used) if name in named}
    kept |= {name: list(map(_token, config[name])) for name in _TOKEN_LISTS if isinstance(config.get(name), list)}
    if isinstance(added := config.get("added_tokens_decoder"), dict):
        kept["added_tokens_decoder"] = {number: _token(token) for number, token in added.items()}
    return json.dumps(kept, indent=2).encode()


def without_credentials(
    files: Mapping[str, bytes], config: Mapping[str, Any], template: bytes | None
) -> dict[str, bytes]:
    """transformers takes an argument such as use_auth_token for a special token, and adds its value to the vocabulary.

    Such a token keeps its id, and is given another text. One that the chat `template` writes is the model's own.
    """
    values = [value for name, value in config.items() if name.endswith("_token") and name not in _TOKENS]
    kept = dict(files)
    for number, value in enumerate(values):
        if isinstance(value, str) and _CREDENTIAL.fullmatch(value) and value.encode() not in (template or b""):
            old, new = f'"{value}"'.encode(), f'"<removed_{number}>"'.encode()
            kept |= {name: data.replace(old, new) for name, data in kept.items() if name.endswith(".json")}
    return kept


def _is_plain(value: Any) -> bool:
    """Whether it holds neither further keys nor a path."""
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return not isinstance(value, dict) and not (isinstance(value, str) and re.search(r"[/\\]", value))


def _token(token: Any) -> Any:
    """A token is its text, or an object that holds it."""
    keys = ("__type", "content", *ADDED_TOKEN_FLAGS)
    return {key: token[key] for key in keys if key in token} if isinstance(token, dict) else token
