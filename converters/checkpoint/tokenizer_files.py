"""What a package keeps of a checkpoint so that it can work with text: tokenizer, chat template, generation settings.

The files keep transformers' names, so that it and swift-transformers can load their folder.
"""

from __future__ import annotations

import inspect
import string
from dataclasses import replace
from pathlib import Path
from typing import Any

from mil_lower.converters.checkpoint.files import TOKENIZER, Files
from mil_lower.converters.checkpoint.generation import generation_settings, settings_to_keep
from mil_lower.converters.checkpoint.tokenizer_config import ADDED_TOKEN_FLAGS, needed_settings, without_credentials
from mil_lower.converters.source import Source
from mil_lower.converters.torch_extra import require_extra
from mil_lower.graph.errors import Error, InvalidError, UnsupportedError

TOKENIZER_CONFIG, CHAT_TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_SPECIAL_TOKENS, _PROCESSOR_TEMPLATE = "special_tokens_map.json", "chat_template.json"
# What transformers builds a tokenizer from, in the absence of a tokenizer.json.
VOCABULARIES = ["vocab.*", "*vocab.json", "merges.txt", "*.model", "*.spm", "bpe.codes"]
_TRIAL_TEXTS = (
    "A Photo of 12 cats, isn't it?",
    " two  spaces\nand a line ",
    "Crème brûlée à 東京",
    " x".join(string.punctuation),
)


def with_tokenizer_files(source: Source, files: Files, loaded: Any = None) -> Source:
    """A model is of use without its tokenizer, so one that cannot be read gives a note and no error."""
    settings = generation_settings(files)
    kept, notes = settings_to_keep(settings) if source.workflow.generate else {}, []
    advice = "`generate` will need --tokenizer or --ids." if source.workflow.generate else "It takes token ids."
    try:
        kept |= tokenizer_files(files, loaded, only_reads=not source.workflow.generate)
    except Error as error:
        notes.append(f"The package holds no tokenizer: {error}. {advice}")
        if settings.get("stop_strings"):
            notes.append("Without a tokenizer, `generate` cannot apply the checkpoint's stop_strings.")
    return replace(
        source,
        tokenizer_files=kept,
        tokenizer=kept.get(TOKENIZER),
        presets=replace(source.presets, notes=[*source.presets.notes, *notes]),
    )


def tokenizer_files(files: Files, loaded: Any = None, only_reads: bool = False) -> dict[str, bytes]:
    """The contents of a tokenizer's folder, by file name. There is a tokenizer.json if one can be had.

    transformers rebuilds most tokenizers from their class and settings, so one that it has `loaded` may differ from the
    checkpoint's tokenizer.json, and takes its place. `only_reads` says that the model writes no text.
    """
    files.fetch([TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE, _SPECIAL_TOKENS, _PROCESSOR_TEMPLATE])
    config = files.read_json(TOKENIZER_CONFIG) or {}
    if "added_tokens_decoder" not in config:  # Older checkpoints name their special tokens in a file apart.
        config |= files.read_json(_SPECIAL_TOKENS) or {}
    template = _chat_template(files, config.pop("chat_template", None))
    arguments: list[str]
    if loaded is not None:
        kept, arguments = _from_loaded(loaded, files, config, only_reads)
        template = own.encode() if isinstance(own := loaded.chat_template, str) else template
    elif (files.folder / TOKENIZER).is_file():
        kept, arguments = {TOKENIZER: _with_added_tokens((files.folder / TOKENIZER).read_bytes(), config)}, []
    else:
        kept, arguments = _from_loaded(_from_vocabulary(files, config), files, config)
    kept[TOKENIZER_CONFIG] = needed_settings(config, template, arguments)
    return without_credentials(kept, config, template) | ({CHAT_TEMPLATE: template} if template else {})


def parse_tokenizer(data: bytes, name: object = TOKENIZER) -> Any:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_buffer(data)
    except Exception as error:  # The library raises nothing narrower.
        raise InvalidError(f"{name} is not a tokenizer ({error})") from None


def load_with_transformers(folder: Path) -> Any:
    require_extra(f"a tokenizer without a {TOKENIZER}", "transformers")
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # It reports a fault in the files with any kind of exception.
        reason = " ".join(str(error).split())[:300]
        raise InvalidError(f"transformers cannot load the tokenizer ({type(error).__name__}: {reason})") from error


def _from_vocabulary(files: Files, config: dict[str, Any]) -> Any:
    files.fetch([*VOCABULARIES, "added_tokens.json"])
    if not any(any(files.folder.glob(pattern)) for pattern in VOCABULARIES):
        raise InvalidError(f"the checkpoint has no {TOKENIZER} and no vocabulary")
    if config.get("auto_map"):
        raise UnsupportedError(f"{TOKENIZER_CONFIG} names code of the checkpoint's own, which is never run")
    return load_with_transformers(files.folder)


def _from_loaded(
    tokenizer: Any, files: Files, config: dict[str, Any], only_reads: bool = False
) -> tuple[dict[str, bytes], list[str]]:
    """The files, and the settings that only this tokenizer's class needs. Adds to `config` what that leaves unsaid."""
    config |= {"tokenizer_class": type(tokenizer).__name__, **tokenizer.special_tokens_map}
    if hasattr(tokenizer, "backend_tokenizer"):
        try:
            return {TOKENIZER: tokenizer.backend_tokenizer.to_str().encode()}, []
        except Exception as error:  # The library raises nothing narrower, for a step that is written in Python.
            raise UnsupportedError(f"its tokenizer cannot be saved ({error})") from None
    if only_reads and (same := _same_as_json(tokenizer, files)) is not None:
        return {TOKENIZER: same}, []
    # This one is written in Python, as Marian's is. Only transformers can run it, from the files that it came in.
    paths = [files.folder / name for name in (*tokenizer.vocab_files_names.values(), "added_tokens.json")]
    kept = {path.name: path.read_bytes() for path in paths if path.is_file()}
    kept |= {name: _without_training_paths(data) for name, data in kept.items() if name.endswith((".model", ".spm"))}
    arguments = inspect.signature(type(tokenizer).__init__).parameters
    return kept, [name for name in arguments if name not in tokenizer.vocab_files_names]


def _same_as_json(tokenizer: Any, files: Files) -> bytes | None:
    """The checkpoint's tokenizer.json, made to drop the punctuation that `tokenizer` drops, if they then agree."""
    from tokenizers import Regex, normalizers

    try:
        own = parse_tokenizer((files.folder / TOKENIZER).read_bytes())
    except (OSError, InvalidError):
        return None
    if dropped := [mark for mark in string.punctuation if tokenizer.encode(f"a{mark}b") == tokenizer.encode("ab")]:
        dropping = normalizers.Replace(Regex("[" + "".join(f"\\{mark}" for mark in dropped) + "]"), "")
        own.normalizer = normalizers.Sequence([dropping, *filter(None, [own.normalizer])])
    agrees = all(own.encode(text).ids == tokenizer.encode(text) for text in _TRIAL_TEXTS)
    return bytes(own.to_str().encode()) if agrees else None


def _with_added_tokens(data: bytes, config: dict[str, Any]) -> bytes:
    """transformers adds the tokens that only the config lists, so a chat template may rely on them."""
    from tokenizers import AddedToken

    tokenizer = parse_tokenizer(data)
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    try:
        listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
        missing = [
            AddedToken(token["content"], **{flag: token[flag] for flag in ADDED_TOKEN_FLAGS if flag in token})
            for _, token in listed
            if token["content"] not in present
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InvalidError(f"added_tokens_decoder in {TOKENIZER_CONFIG} is damaged ({error!r})") from None
    tokenizer.add_tokens(missing)
    return bytes(tokenizer.to_str().encode())  # Only what the library knows is written again.


def _chat_template(files: Files, configured: Any) -> bytes | None:
    """It has had three homes. The config may list several by name, of which the others are for tools."""
    if (files.folder / CHAT_TEMPLATE).is_file():
        return (files.folder / CHAT_TEMPLATE).read_bytes()
    found = configured or (files.read_json(_PROCESSOR_TEMPLATE) or {}).get("chat_template")
    if isinstance(found, list):
        found = {entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)}
    found = found.get("default") if isinstance(found, dict) else found
    return found.encode(errors="replace") if isinstance(found, str) else None


def _without_training_paths(data: bytes) -> bytes:
    """A SentencePiece model records the files that it was trained on."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto.FromString(data)
    for name in ("input", "model_prefix", "seed_sentencepieces_file"):
        if name in model.trainer_spec.DESCRIPTOR.fields_by_name:
            model.trainer_spec.ClearField(name)
    model.normalizer_spec.ClearField("normalization_rule_tsv")
    return bytes(model.SerializeToString())
