"""Writing the Swift package, which needs no compiler."""

import json

from click.testing import CliRunner
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from mil_lower.cli.group import cli
from mil_lower.swift_package.tokenizer import _CLASSES, for_swift
from tests.swift.building import written
from tests.test_stored_formats import FORMAT_1


def inspect(*arguments):
    return CliRunner().invoke(cli, ["inspect", *map(str, arguments)])


def test_recommended_samples_only_if_the_checkpoint_does(package):
    paths = (written(each)["FOLDER"] / "model.json" for each in (package, FORMAT_1 / "bart.mlpackage"))
    found = [json.loads(path.read_text())["recommended"] for path in paths]
    assert [(each["temperature"], each["top_k"]) for each in found] == [(0.8, 20), (0, 50)]


def test_the_tokenizer_as_swift_transformers_wants_it():
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), ("<0x0A>", 0), ("a", -1)], 0, True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    files = {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": b'{"tokenizer_class": "New"}'}
    found = for_swift(files)
    assert (found.obstacle, found.letter) == (None, 2)
    config = json.loads(found.files["tokenizer_config.json"])
    assert config == {"tokenizer_class": "T5Tokenizer", "clean_up_tokenization_spaces": False}
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Nmt()])
    assert ported(tokenizer).obstacle.endswith("no Nmt normalizer")


def ported(tokenizer):
    return for_swift({"tokenizer.json": tokenizer.to_str().encode()})


def test_swift_transformers_adds_no_tokens_and_lowers_no_text_of_its_own_accord():
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "<s>": 1, "</s>": 2, "A": 3}))
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    files = ported(tokenizer).files
    step = json.loads(files["tokenizer.json"])["post_processor"]
    assert (step["type"], step["cls"], step["sep"]) == ("BertProcessing", ["<s>", 1], ["</s>", 2])
    assert json.loads(files["tokenizer_config.json"])["do_lower_case"] is False


def test_marks_that_swift_transformers_would_ignore():
    assert "</w>" in ported(Tokenizer(models.BPE({"a</w>": 0}, [], end_of_word_suffix="</w>"))).obstacle
    assert "<unk>" in ported(Tokenizer(models.WordPiece({"<unk>": 0}, unk_token="<unk>"))).obstacle
    assert not ported(Tokenizer(models.BPE({"a": 0}, [], end_of_word_suffix=""))).obstacle


def test_only_a_package_with_a_portable_tokenizer_imports_swift_transformers(package, tmp_path, monkeypatch):
    inspect(package, "--swift", tmp_path / "without")
    monkeypatch.setitem(_CLASSES, "WordLevel", "PreTrainedTokenizer")
    inspect(package, "--swift", tmp_path / "with")
    assert "TOKENIZERS" not in (tmp_path / "without/Package.swift").read_text()
    assert '.define("TOKENIZERS")' in (tmp_path / "with/Package.swift").read_text()


def test_the_folder(package, tmp_path):
    assert "not been built against Apple's SDK" in inspect(package, "--swift", tmp_path).stdout
    (tmp_path / "Package.swift").write_text("mine")
    assert "not an empty folder" in inspect(package, "--swift", tmp_path).stderr
    assert (tmp_path / "Package.swift").read_text() == "mine"
    assert "inside the package" in inspect(package, "--swift", package / "swift").stderr
    assert "--swift" in inspect(package, tmp_path / "new").stderr
