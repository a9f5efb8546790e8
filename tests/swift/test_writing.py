"""Writing the Swift package, which needs no compiler."""

import json

from click.testing import CliRunner
from tokenizers import Tokenizer, decoders, models, normalizers

from mil_lower.cli.group import cli
from mil_lower.swift_package.tokenizer import for_swift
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
    ported = for_swift(files)
    assert (ported.obstacle, ported.letter) == (None, 2)
    config = json.loads(ported.files["tokenizer_config.json"])
    assert config == {"tokenizer_class": "T5Tokenizer", "clean_up_tokenization_spaces": False}
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Nmt()])
    assert for_swift({"tokenizer.json": tokenizer.to_str().encode()}).obstacle.endswith("no Nmt normalizer")


def test_the_folder(package, tmp_path):
    assert "not been built against Apple's SDK" in inspect(package, "--swift", tmp_path).stdout
    (tmp_path / "Package.swift").write_text("mine")
    assert "not an empty folder" in inspect(package, "--swift", tmp_path).stderr
    assert (tmp_path / "Package.swift").read_text() == "mine"
    assert "inside the package" in inspect(package, "--swift", package / "swift").stderr
    assert "--swift" in inspect(package, tmp_path / "new").stderr
