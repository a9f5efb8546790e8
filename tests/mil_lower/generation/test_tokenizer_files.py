import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from coremltools.libmodelpackage import ModelPackage

from mil_lower.converters import torch_extra
from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.checkpoint.tokenizer_files import tokenizer_files
from mil_lower.converters.reading import survey
from mil_lower.converters.source import Request
from mil_lower.generation.chat import Conversation
from mil_lower.generation.text import Tokenizer, find_tokenizer
from mil_lower.package.reading import read_package
from mil_lower.samples.recordings import _DATA
from mil_lower.swift_package.tokenizer import for_swift
from tests.converters.checkpoint import tiny
from tests.mil_lower.generation.vocabularies import write_tokenizer
from tests.test_stored_formats import FORMAT_1

SENTENCE = "The train from Lisbon was late,  but nobody seemed to mind: 12€.\n"


def test_apples_library_finds_the_model_and_the_tokenizer(package):
    opened = ModelPackage(str(package))
    assert opened.getRootModel().path().endswith("model.mlmodel")
    item = opened.findItemByNameAuthor("tokenizer", "mil-lower")
    assert item.path() == str(package / "Data" / "mil-lower" / "tokenizer")
    names = ["chat_template.jinja", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    assert list(read_package(package).tokenizer_files()) == names


def test_no_path_is_recorded(package):
    contents = b"".join(file.read_bytes() for file in package.rglob("*") if file.is_file())
    assert b"/home/ada" not in contents
    assert str(package.parent.parent).encode() not in contents


PRIVATE = {"use_auth_token": "hf_private1", "api_key": "private", "extra": {"a": ["private"]}, "src_lang": "/private/x"}


def test_only_the_keys_that_are_needed_leave_the_checkpoint(tmp_path):
    """transformers has added the access token to this vocabulary, as it does with any argument of such a name."""
    tokens = {"bos_token": {"content": "<user>", "note": "private"}, "turn_token": "<system>", "other_token": "private"}
    added = {"70": {"content": "hf_private1", "note": "private"}, "71": {"content": "<b>"}}
    config = {"added_tokens_decoder": added, "chat_template": "{{ bos_token }}{{ turn_token }}", "legacy": False}
    write_tokenizer(tiny.write(tmp_path, **PRIVATE), **PRIVATE, **tokens, **config)
    (tmp_path / "generation_config.json").write_text(json.dumps(PRIVATE | {"top_k": 3}))
    kept = survey(tmp_path, Request(context=1)).tokenizer_files
    assert b"private" not in b"".join(kept.values())
    assert json.loads(kept["generation_config.json"]) == {"top_k": 3}
    tokenizer = Tokenizer(kept)
    assert (tokenizer.config["legacy"], tokenizer.encode("<b>")) == (False, [71])
    assert Conversation(tokenizer).prompt("") == [67, 66]
    older = {"tokenizer.json": kept["tokenizer.json"], "tokenizer_config.json": json.dumps(PRIVATE).encode()}
    assert b"private" not in b"".join(for_swift(older).files.values())


def test_an_older_package_has_its_tokenizer_where_it_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(write_tokenizer(tmp_path)))
    package = read_package(FORMAT_1 / "decoder.mlpackage")
    data = json.loads(package.spec.description.metadata.userDefined["mil_lower"])
    data["source"]["decoder"]["tokenizer"] = {"path": "~"}
    package.spec.description.metadata.userDefined["mil_lower"] = json.dumps(data)
    assert find_tokenizer(replace(package)).encode("w7") == [7]


@pytest.mark.parametrize(
    ("configured", "files"),
    [
        ("mine", {}),
        ([{"name": "tool_use", "template": "other"}, {"name": "default", "template": "mine"}], {}),
        ("other", {"chat_template.jinja": "mine"}),
        (None, {"chat_template.json": '{"chat_template": "mine"}'}),
    ],
)
def test_each_home_of_a_template(tmp_path, configured, files):
    write_tokenizer(tmp_path, chat_template=configured)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert Tokenizer(tokenizer_files(Files(tmp_path))).chat_template == "mine"


def test_tokens_that_only_the_config_lists(tmp_path):
    listed = {"100": {"content": "<b>", "special": True}, "70": {"content": "<a>"}, "69": {"content": "</s>"}}
    tokenizer = Tokenizer(tokenizer_files(Files(write_tokenizer(tmp_path, added_tokens_decoder=listed))))
    assert tokenizer.encode("<a><b></s>") == [70, 71, 69]
    assert [tokenizer.is_special(token) for token in (70, 71)] == [False, True]


@pytest.mark.parametrize(
    ("name", "reason"), [("tokenizer.json", "is not a tokenizer"), ("vocab.json", "pip install 'mil-lower[torch]'")]
)
def test_a_tokenizer_that_cannot_be_read_is_left_out(tmp_path, monkeypatch, name, reason):
    monkeypatch.setattr(torch_extra, "importlib", SimpleNamespace(import_module=lambda name: __import__("no_" + name)))
    (tiny.write(tmp_path) / name).write_text("{}")
    source = survey(tmp_path, Request(context=1))
    assert (source.tokenizer_files, source.unsupported) == ({}, [])
    assert reason in source.presets.notes[-1]


def _sentencepiece(path, model_type):
    import sentencepiece

    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            input=str(_DATA / "text.txt"), model_writer=file, vocab_size=150, model_type=model_type, minloglevel=2
        )
    model = sentencepiece.SentencePieceProcessor(str(path))
    return [model.id_to_piece(token) for token in range(150)]


def _merges(folder):
    from tokenizers import ByteLevelBPETokenizer

    trained = ByteLevelBPETokenizer()
    trained.train([str(_DATA / "text.txt")], vocab_size=300, special_tokens=["<|endoftext|>"], show_progress=False)
    trained.save_model(str(folder))


def _marian(folder):
    pieces = {*_sentencepiece(folder / "source.spm", "unigram"), *_sentencepiece(folder / "target.spm", "bpe"), "<pad>"}
    (folder / "vocab.json").write_text(json.dumps({piece: token for token, piece in enumerate(sorted(pieces))}))


@pytest.mark.torch
@pytest.mark.parametrize(
    ("model_type", "write"),
    [
        ("gpt2", _merges),
        ("llama", lambda folder: _sentencepiece(folder / "tokenizer.model", "bpe")),
        ("t5", lambda folder: _sentencepiece(folder / "spiece.model", "unigram")),
        ("marian", _marian),
    ],
)
def test_a_vocabulary_without_a_tokenizer_json(tmp_path, model_type, write):
    import transformers

    write(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"hf_token": "hf_private1"}))
    files, theirs = tokenizer_files(Files(tmp_path)), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ("tokenizer.json" in files) == (model_type != "marian")
    assert not any(text.encode() in b"".join(files.values()) for text in (str(tmp_path), str(_DATA), "hf_private1"))
    ours, ids = Tokenizer(files), theirs(SENTENCE).input_ids
    assert len(set(ids)) > 15
    assert (ours.encode(SENTENCE), ours.decode(ids)) == (ids, theirs.decode(ids, skip_special_tokens=True))


@pytest.mark.download
def test_smollm2s_conversation_is_transformers():
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    conversation = Conversation(Tokenizer(tokenizer_files(Files.of(name))))
    conversation.add("Name a river.", "The Tagus.")
    texts = [("user", "Name a river."), ("assistant", "The Tagus."), ("user", SENTENCE)]
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    want = theirs.apply_chat_template([{"role": r, "content": c} for r, c in texts], add_generation_prompt=True)
    assert (conversation.prompt(SENTENCE), conversation.end_tokens) == (want["input_ids"], [theirs.eos_token_id])
