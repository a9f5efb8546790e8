import json
import shutil
from dataclasses import replace

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

import mil_lower
from mil_lower.converters.checkpoint.facts import decoder_functions
from mil_lower.swift_package.facts import Fact, facts_source, sampling_fact, workflow_facts
from mil_lower.swift_package.tokenizer import for_swift
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.stages import Generate
from tests.converters.checkpoint import tiny
from tests.mil_lower.generation.swift_packages import inspect, names_in, names_in_the_swift, written
from tests.support import parse
from tests.swift import parse_swift
from tests.test_stored_formats import FORMAT_1


def test_a_decoder(package, tmp_path):
    facts = written(package, tmp_path / "state")
    want = {"context": "70", "chatEndTokens": "[69]", "hasState": "true"}
    assert {name: facts[name] for name in want} == want
    assert "temperature: 0.8,\n        topK: 20," in next(tmp_path.rglob("Facts.swift")).read_text()
    other = mil_lower.convert(tiny.write(tmp_path), tmp_path / "io.mlpackage", context=8, cache="io", precision="fp16")
    facts = written(other.package, tmp_path / "io")
    assert (facts["hasState"], facts["cacheShape"], facts["hasTokenizer"]) == ("false", "[2, 2, 8, 8]", "false")
    assert names_in(package, other.package) - names_in_the_swift(tmp_path / "state") == {"next_position"}
    assert names_in_the_swift(tmp_path / "state") <= names_in(package, other.package)


@pytest.mark.parametrize(
    ("name", "module"), [('a"\\(exit(1))\n```', "AExit1Generation"), ("3-été", "Model3TGeneration")]
)
def test_an_older_package_under_any_name(tmp_path, name, module):
    package = shutil.copytree(FORMAT_1 / "decoder.mlpackage", tmp_path / f"{name}.mlpackage")
    assert 'function: "prefill"' in written(package, tmp_path / "out")["fillFunctions"]
    assert (tmp_path / "out" / "Sources" / module).is_dir()


def test_functions_come_in_order_of_cost():
    stage = Generate(decoder_functions(600, 64), 600, 9)
    facts = {fact.name: fact.value for fact in workflow_facts(Workflow([stage]), stage, 0)}
    assert facts["fillFunctions"] == [("fill_256", 192, 256), ("fill", 599, 600), ("prefill", 599, 600)]
    assert facts["decodeFunctions"] == [("decode_256", 255, 256), ("decode_512", 511, 512), ("decode", 599, 600)]
    assert Fact("padding", "Int", -1) in workflow_facts(Workflow([stage]), replace(stage, recurrent=True), 0)


def test_recommended_samples_only_if_the_checkpoint_does():
    settings = [{"temperature": 0.7} | given for given in ({}, {"do_sample": False}, {"do_sample": True})]
    assert [sampling_fact(each).value.temperature for each in settings] == [0, 0, 0.7]


def test_metadata_stays_data():
    source = facts_source([Fact("a", "[Int]", ["exit(1)", *range(50)]), Fact("b", "[String: Int]", {'"\\(x)': 1})])
    kinds = {node.type for node in parse_swift(source)}
    assert not kinds & {"call_expression", "interpolated_expression"}


def test_the_parser_refuses_what_is_not_swift():
    with pytest.raises(AssertionError):
        parse_swift("func f( { let = }")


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
    assert "not been built" in inspect(package, "--swift", tmp_path).stdout
    (tmp_path / "Package.swift").write_text("mine")
    assert "not an empty folder" in inspect(package, "--swift", tmp_path).stderr
    assert (tmp_path / "Package.swift").read_text() == "mine"
    assert "inside the package" in inspect(package, "--swift", package / "swift").stderr
    assert "--swift" in inspect(package, tmp_path / "new").stderr
    parse_swift(inspect("--swift", package).stdout)


def test_a_package_that_generates_no_text(tmp_path):
    mil_lower.convert(parse("(float[2] x) => (float[2] y) {y = Relu(x)}"), tmp_path / "m.mlpackage", precision="fp32")
    assert "Leave out the folder" in inspect(tmp_path / "m.mlpackage", "--swift", tmp_path / "out").stderr
    assert not (tmp_path / "out").exists()
