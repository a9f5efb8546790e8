"""Loading a checkpoint with transformers. Only safetensors and transformers' own classes are ever used."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from mil_lower.converters.checkpoint.facts import refuse_altered
from mil_lower.converters.checkpoint.files import CONFIG, Files
from mil_lower.converters.checkpoint.settings import Settings
from mil_lower.converters.checkpoint.tensors import shard_paths
from mil_lower.converters.hub.backbones import mend_timm_config, replace_timm_backbone, require_timm
from mil_lower.converters.hub.tasks import FEATURES, Task, architecture, is_timm
from mil_lower.converters.hub.tuning import apply_adapter
from mil_lower.graph.errors import Error, InvalidError, UnsupportedError

# What tokenizers and processors are read from.
SMALL_FILES = ["*token*.json", "*processor_config.json", "vocab.*", "merges.txt", "*.model", "bpe.codes"]
_ONLY_FOR_TRAINING = re.compile(r"masked_spec_embed|mask_token|num_batches_tracked")
_LONGEST_REASON = 300

LOADING = {  # For `from_pretrained`.
    "dtype": torch.float32,
    "use_safetensors": True,
    "trust_remote_code": False,
    "use_kernels": False,  # Those are downloaded code too.
    "local_files_only": True,
    "output_loading_info": True,
    "ignore_mismatched_sizes": True,  # `refuse_gaps` names them.
}


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars and its reports on unused weights, which `load_model` judges itself."""
    logging: Any = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "At least one mel filter has all zero")  # As AST's own have.
            yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def blaming(failure: str) -> Iterator[None]:
    """transformers reports a fault in a checkpoint with any kind of exception."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        reason = reason if len(reason) <= _LONGEST_REASON else f"{reason[:_LONGEST_REASON]}..."
        raise InvalidError(f"{failure} ({type(error).__name__}: {reason})") from error


def load_model(files: Files, task: Task) -> Any:
    """The model in float32. A checkpoint that lacks weights for the task is refused, as they would be random."""
    config = load_config(files)
    loader = _loader(config, task)
    renamed = replace_timm_backbone(config)
    shard_paths(files)
    files.fetch([CONFIG, *SMALL_FILES])  # The Hub warns if none is there.
    with blaming("transformers cannot load it"):
        model, report = loader.from_pretrained(files.folder, config=config, key_mapping=renamed, **LOADING)
    mismatched, missing = gaps_after_tuning(model, files, report)
    if task.loader == FEATURES.loader and any(name.startswith("pooler.") for name in missing):
        model.pooler, missing = None, [name for name in missing if not name.startswith("pooler.")]
    refuse_gaps(mismatched, missing, task.name)
    return model.eval().requires_grad_(False)


def gaps_after_tuning(model: Any, files: Files, report: Any) -> tuple[list[tuple[str, Any, Any]], list[str]]:
    """Applies any adapter, which may bring a head. Returns the tensors that still do not fit, and those that lack."""
    given = apply_adapter(model, files)
    mismatched = [misfit for misfit in report["mismatched_keys"] if misfit[0] not in given]
    return mismatched, [name for name in report["missing_keys"] if name not in given]


def refuse_gaps(mismatched: Iterable[tuple[str, Any, Any]], missing: Iterable[str], purpose: str) -> None:
    """transformers fills these tensors with random numbers."""
    if misfits := sorted(mismatched):
        name, stored, wanted = misfits[0]
        raise InvalidError(f"tensor '{name}' has shape {list(stored)}, but {CONFIG} implies {list(wanted)}")
    if needed := sorted(name for name in missing if not _ONLY_FOR_TRAINING.search(name)):
        more = f" and {len(needed) - 1} more" * (len(needed) > 1)
        raise InvalidError(f"it lacks the tensor '{needed[0]}'{more}, so it was not trained for {purpose}")


def load_processor(loader: str, folder: Path, what: str) -> Any:
    with blaming(f"transformers cannot load its {what}"):
        return getattr(transformers, loader).from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def refuse_own_code(files: Files, name: str) -> None:
    """transformers would put a class of its own in the place of the checkpoint's, with other results."""
    settings = Settings(files.read_json(name) or {}, name)
    if settings.get("auto_map"):
        raise settings.unsupported("auto_map", "it names code of the checkpoint's own, which is never run")


def load_config(files: Files, ignores_own_code: bool = False) -> Any:
    if (values := files.read_json(CONFIG)) is None:
        raise InvalidError(f"it has no {CONFIG}{files.onnx_hint()}")
    refuse_altered(files, values)
    if not ignores_own_code:
        refuse_own_code(files, CONFIG)
    if is_timm(values):
        require_timm("it is a timm checkpoint")
    settings = Settings(values, CONFIG)
    if settings.get("transformers_weights"):
        raise settings.unsupported("transformers_weights", "the weights must be model.safetensors, or its shards")
    if (name := architecture(values)) and name not in dir(transformers):
        raise UnsupportedError(
            f"transformers {transformers.__version__} has no class {name}: upgrade it, "
            "or load the model yourself and give the module to mil_lower.convert"
        )
    with blaming(f"transformers cannot read {CONFIG}"):
        config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=False, local_files_only=True)
        if is_timm(values):
            mend_timm_config(config, values)
    # These two can name kernels to download and run. None is transformers' own choice.
    config._attn_implementation = config._experts_implementation = None
    config.use_cache = config.output_attentions = config.output_hidden_states = False
    config.return_dict = True
    return config


def _loader(config: Any, task: Task) -> Any:
    loaders = [getattr(transformers, name) for name in (task.loader, *task.other_loaders)]
    loader = next((one for one in loaders if type(config) in one._model_mapping), loaders[0])
    if task.loader == FEATURES.loader and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        return transformers.AutoModelForTextEncoding  # Of a model such as T5, only the encoder.
    if type(config) not in loader._model_mapping:
        raise UnsupportedError(f"transformers has no {task.name} model of the type '{config.model_type}'")
    return loader
