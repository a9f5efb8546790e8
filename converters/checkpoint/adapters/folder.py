"""An adapter and its base as one checkpoint: a scratch folder of links to the files of both."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
import weakref
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path

from mil_lower.converters.checkpoint.adapters.changes import Changes, read_changes
from mil_lower.converters.checkpoint.adapters.config import AdapterConfig
from mil_lower.converters.checkpoint.facts import quantization_of
from mil_lower.converters.checkpoint.files import ADAPTER_CONFIG, CONFIG, INDEX, MODULES, TOKENIZER, WEIGHTS, Files
from mil_lower.converters.checkpoint.tokenizer_files import CHAT_TEMPLATE, TOKENIZER_CONFIG, VOCABULARIES
from mil_lower.converters.source import Source
from mil_lower.graph.errors import InvalidError, UnsupportedError, about
from mil_lower.graph.weights import Weight

_SET_BASE = f"'base_model_name_or_path' in {ADAPTER_CONFIG}"
_FACTORS = "*.lora_[AB]"
_ON_THE_HUB = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")  # The oldest models have no owner in their id.
_IN_A_CACHE = re.compile(r".*/models--(?P<id>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})/?")
_OF_TOKENIZER = [TOKENIZER, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json", *VOCABULARIES]


@dataclass(frozen=True, kw_only=True)
class TunedFiles(Files):
    """Its weights are the base's. Of the other files, the adapter's own win."""

    base: Files
    own: Files
    changes: Changes
    merges: bool  # If not, the base's weights stay as they are, and each branch is computed beside its layer.
    hidden: tuple[str, ...]  # Patterns, for files of the base.

    @property
    def stored(self) -> Files:
        return self.base

    def fetch(self, names: list[str]) -> None:
        for files, hidden in ((self.own, ()), (self.base, self.hidden)):
            files.fetch([name for name in names if files is self.base or name != WEIGHTS])
            for path in files.folder.iterdir():
                link = self.folder / path.name
                if not os.path.lexists(link) and not any(fnmatch(path.name, one) for one in ("adapter_*", *hidden)):
                    link.symlink_to(path.absolute())


def with_base(own: Files, merges: bool) -> Files:
    """A checkpoint that is no adapter stays as it is."""
    if (values := own.read_json(ADAPTER_CONFIG)) is None:
        return own
    config = AdapterConfig(values)
    changes, base = read_changes(own, config), _find_base(own, config)
    with about(f"its base {config.base}"):
        settings = _base_settings(base, own)
    if not _is_same(base, own) and any((own.folder / name).is_file() for name in (WEIGHTS, INDEX)):
        raise InvalidError(
            "it holds both a whole model and an adapter, which may be merged into it already. Move the adapter's two "
            f"files to a folder of their own, and convert the one that you mean. Its base is {_SET_BASE}"
        )
    own.fetch([*_OF_TOKENIZER, CHAT_TEMPLATE])
    hidden = _OF_TOKENIZER.copy() if any(any(own.folder.glob(name)) for name in (TOKENIZER, *VOCABULARIES)) else []
    hidden += [CHAT_TEMPLATE] if (own.read_json(TOKENIZER_CONFIG) or {}).get("chat_template") else []
    hidden += [MODULES] if "For" in config.head else []  # A head has taken the place of the base's pooling.
    # An adapter's own config.json tells how the base was quantized for training, which does not matter here.
    settings |= {key: value for key, value in (own.read_json(CONFIG) or {}).items() if key != "quantization_config"}
    folder = Path(tempfile.mkdtemp(prefix="mil-lower-"))
    (folder / CONFIG).write_text(json.dumps(settings))
    files = TunedFiles(folder, head=config.head, base=base, own=own, changes=changes, merges=merges, hidden=(*hidden,))
    weakref.finalize(files, shutil.rmtree, folder, ignore_errors=True)
    files.fetch([])
    return files


def noting_adapter(source: Source, files: Files) -> Source:
    """Branches are not compressed: they are small, and calibrating one takes as long as calibrating its layer."""
    if not isinstance(files, TunedFiles):
        return source
    count, how = len(files.changes.branches), "is merged into" if files.merges else "adds a branch to"
    notes = [f"The adapter {how} {count} of its base's layers.", *source.presets.notes]
    read = (value for graph in source.functions.values() for node in graph.nodes for value in node.operands)
    globs = [_FACTORS] if any(isinstance(v.data, Weight) and fnmatch(v.name or "", _FACTORS) for v in read) else []
    return replace(source, presets=replace(source.presets, notes=notes, uncompressed=globs))


def _find_base(own: Files, config: AdapterConfig) -> Files:
    """peft looks for a relative path in the working directory. An adapter may also have moved with its base."""
    name, advice = config.base, f"set {_SET_BASE} to the base model's folder or Hugging Face id"
    if not name:
        raise InvalidError(f"the adapter names no base: {advice}")
    here = own.folder.resolve()
    for start in (Path(), here, here.parent):
        if os.path.isdir(folder := start / os.path.expanduser(name)):
            return Files(folder)
    cached = _IN_A_CACHE.fullmatch(name)
    if not cached and not _ON_THE_HUB.fullmatch(name):
        raise InvalidError(f"its base {name} is not a folder on this machine: {advice}")
    hub_id, revision = (cached["id"].replace("--", "/"), cached["commit"]) if cached else (name, config.revision)
    with about(f"its base {name} ({_SET_BASE})"):
        return Files.on_hub(hub_id, revision or None)


def _base_settings(base: Files, own: Files) -> dict[str, object]:
    if (base.folder / ADAPTER_CONFIG).is_file() and not _is_same(base, own):
        raise UnsupportedError(f"it is an adapter too: merge it with peft, and set {_SET_BASE} to the result")
    if (settings := base.read_json(CONFIG)) is None:
        raise InvalidError(f"it has no {CONFIG}: check {_SET_BASE}")
    if sign := quantization_of(settings):
        download = f", in a copy from `hf download {own.hub_id} --local-dir adapter`," if own.hub_id else ""
        raise UnsupportedError(
            f"{sign}, so it is quantized: set {_SET_BASE}{download} to the model that it was made from, "
            "and pass --weights to compress the result"
        )
    return settings


def _is_same(one: Files, other: Files) -> bool:
    return one.folder.samefile(other.folder)
