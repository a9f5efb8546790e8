"""Swift writes the tokens that Python writes."""

import json
from dataclasses import asdict
from importlib import resources

import numpy as np
import pytest

import mil_lower
from mil_lower.converters.checkpoint.generation import read_rules
from mil_lower.converters.checkpoint.settings import Settings
from mil_lower.generation.sampling import Sampler, Sampling
from mil_lower.generation.text import StopStrings, Tokenizer, find_tokenizer
from mil_lower.package.reading import read_package
from mil_lower.swift_package.description import as_json
from mil_lower.workflow.interpreter import likeliest
from mil_lower.workflow.rules import Limits
from scripts.small_decoders import small_model
from tests.converters.checkpoint import tiny
from tests.converters.hub.seq2seq.checkpoints import text_model, whisper
from tests.mil_lower.generation.rule_cases import END, STOP_STRINGS, STOP_TEXT, VOCABULARY, letters, random_settings
from tests.mil_lower.generation.vocabularies import USER, write_tokenizer
from tests.mil_lower.memories.test_windows import IDS, MISTRAL, WANT, WINDOW
from tests.support import snr_db
from tests.swift.building import assert_agrees, command, predict, program, run, written
from tests.test_stored_formats import FORMAT_1

pytestmark = pytest.mark.swift

SPEECH = resources.files("mil_lower.samples") / "data" / "speech.flac"
CONTEXT = 12
RULES = """
struct Case: Decodable { let rules: TokenRules, source: [Int], sampling: Sampling, most: Int }
struct Given: Decodable { let table: [[Float]], cases: [Case], strings: [String], texts: [String], end: Int }
let given: Given = try ModelDescription.decoded(FileHandle.standardInput.readDataToEndOfFile())
for each in given.cases {
    var (sampler, ids) = (Sampler(each.sampling), each.source)
    let limits = Limits(
        rules: each.rules, endTokens: [given.end], promptLength: ids.count, mostTokens: each.most, source: ids)
    while ids.count < each.most {
        ids.append(sampler.sample(limits.apply(to: given.table[ids.count], after: ids), after: ids))
    }
    print(ids)
}
for string in given.strings {
    let ends = 2..<given.texts.count
    print(try ends.map { try completesStopString([string], ids: Array(0..<$0)) { given.texts[$0.count] } })
}
"""


def test_rules_sampling_and_stop_strings():
    rng = np.random.default_rng(0)
    table, cases, want = rng.normal(0, 2, (CONTEXT + 1, VOCABULARY)).astype(np.float32), [], []
    for seed in range(150):
        settings, source = random_settings(rng), rng.integers(END, size=rng.choice([1, 6])).tolist()
        rules, ids = read_rules(Settings(settings, ""), [END], VOCABULARY), list(source)
        sampling = Sampling.of(settings if settings["do_sample"] else {"temperature": 0}, seed)
        choose = Sampler(sampling) if settings["do_sample"] else likeliest
        limits = Limits.of(rules, [END], len(ids), CONTEXT, rules.most_new_tokens(len(ids)), source)
        while len(ids) < limits.most_tokens:
            ids.append(choose(limits.apply(table[len(ids)], ids), ids))
        sampling = asdict(sampling) | {"repetition_penalty": 1}
        cases.append({"rules": asdict(rules), "source": source, "sampling": sampling, "most": limits.most_tokens})
        want.append(ids)
    tokenizer = Tokenizer({"tokenizer.json": letters().to_str().encode()})
    ids = tokenizer.encode(STOP_TEXT)
    want += [list(map(StopStrings([string], tokenizer, ids[:1]), ids[1:])) for string in STOP_STRINGS]
    texts = [tokenizer.decode(ids[:end], False) for end in range(len(ids) + 1)]
    given = {"table": table.tolist(), "cases": cases, "strings": STOP_STRINGS, "texts": texts, "end": END}
    assert list(map(json.loads, run(program(RULES), input=as_json(given)).splitlines())) == want


@pytest.mark.parametrize("cache", ["state", "io"])
def test_a_decoder_through_all_its_functions(tmp_path, cache):
    folder = write_tokenizer(tiny.write(tmp_path / "checkpoint", max_position_embeddings=512))
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [66, 67, 68, 69]}))
    package = mil_lower.convert(folder, tmp_path / "m.mlpackage", context=300, cache=cache, precision="fp32").package
    prompt = " ".join(f"w{token * 7 % 60 + 3}" for token in range(250))
    (answer,) = assert_agrees(package, "--text", prompt, "--max-tokens", 20)
    assert len(answer["generated_text"].split()) == 270
    assert "takes 1 to 300" in predict(package, "--text", prompt + " " + prompt, status=2)


def test_each_of_several_language_models_is_loaded_by_its_name(tmp_path):
    base = write_tokenizer(tiny.write(tmp_path / "base"))
    tiny.adapter(tmp_path / "tuned", base, rank=1)
    models = {name: tmp_path / name for name in ("base", "tuned")}
    package = mil_lower.convert(models, tmp_path / "m.mlpackage", context=16, precision="fp32").package
    folder = written(package)["FOLDER"].with_name("2")
    face, described = (folder / "../../Face.swift").read_text(), json.loads((folder / "model.json").read_text())
    assert '(function: "tuned", folder: folders.appendingPathComponent("2"))' in face
    assert all(name.startswith("tuned_") for name in described["functions"])
    arguments = package, "--text", "w4 w9 w17", "--max-tokens", 9
    want = command("run", *arguments, "--function", "tuned")["answer"]
    assert predict(*arguments, FOLDER=folder) == want != command("run", *arguments)["answer"]
    generate = program("await Command.generate(with: LanguageModel.self)")
    assert "no function 'third'" in run(generate, package, "--function", "third", "w4", status=2, FOLDER=folder)


def test_a_seed_draws_the_same_tokens_and_a_chat_goes_on(package):
    source = """
    let model = try await LanguageModel.load(from: URL(fileURLWithPath: CommandLine.arguments[1]))
    let sampling = Sampling(temperature: 0.8, topK: 20, seed: 5)
    print(try await model.stream("w4", maxTokens: 9, sampling: sampling).reduce("", +))
    var messages: [ChatMessage] = []
    for question in ["w3", "w8 w9"] {
        messages.append(ChatMessage(.user, question))
        messages.append(ChatMessage(.assistant, try await model.stream(chat: messages, maxTokens: 4).reduce("", +)))
        print(messages.last!.content)
    }
    """
    pipe, messages = mil_lower.pipeline(package), []
    drawn = "".join(pipe.stream("w4", do_sample=True, seed=5, max_new_tokens=9))
    for question in ("w3", "w8 w9"):
        messages = pipe([*messages, {"role": "user", "content": question}], max_new_tokens=4)[0]["generated_text"]
    want = [drawn, *(message["content"] for message in messages[1::2])]
    assert run(program(source), package, **written(package)).splitlines() == want


def test_a_prompt_that_ends_in_special_tokens_is_followed_by_a_space(package):
    prompt = "w4" + find_tokenizer(read_package(package)).spelling(USER) * 20
    assert_agrees(package, "--text", prompt, "--max-tokens", 3)


def test_the_releases_packages():
    assert_agrees(FORMAT_1 / "bart.mlpackage", "--text", "w4 w9 w7")
    assert_agrees(FORMAT_1 / "whisper.mlpackage", "--inputs", SPEECH)
    assert_agrees(FORMAT_1 / "whisper.mlpackage", "--inputs", SPEECH, "--timestamps", "--task", "translate")


@pytest.mark.torch
def test_encoder_decoders_with_the_cache_outside(tmp_path):
    folder = text_model(tmp_path / "t5", "T5ForConditionalGeneration")
    command("convert", folder, "-o", tmp_path / "t5.mlpackage", "--cache", "io", "--precision", "fp32", "--context", 20)
    assert_agrees(tmp_path / "t5.mlpackage", "--text", "w4 w9 w7")
    command("convert", whisper(tmp_path / "w"), "-o", tmp_path / "w.mlpackage", "--cache", "io", "--precision", "fp32")
    assert_agrees(tmp_path / "w.mlpackage", "--inputs", SPEECH)


def test_a_model_in_parts_whose_windows_are_read_again_after_going_back(tmp_path):
    folder = write_tokenizer(tiny.write(tmp_path / "mistral", sliding_window=WINDOW, **MISTRAL))
    options = {"context": 400, "precision": "fp32", "part_size": "60kB"}
    summary = mil_lower.convert(folder, tmp_path / "m.mlpackage", **options)
    assert len(summary.parts) > 2
    assert_agrees(summary.package, "--text", "w4 w9 w17", "--max-tokens", 5)
    source = f"""
    let model = try await LanguageModel.load(from: URL(fileURLWithPath: CommandLine.arguments[1]))
    let ids = {IDS[:300]}
    try model.prefill(ids)
    for count in [290, 130] {{
        model.rewind(to: count)
        print(try model.decode(ids[count]))
    }}
    """
    rows = run(program(source), summary.package, **written(summary.package)).splitlines()
    assert snr_db(np.array(list(map(json.loads, rows))), WANT[[290, 130]]) > 45


@pytest.mark.torch
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_recurrent_state_is_passed(precision, tmp_path):
    small_model("lfm2", vocab_size=70).save_pretrained(tmp_path)
    package = mil_lower.convert(write_tokenizer(tmp_path), tmp_path / "m.mlpackage", context=80, precision=precision)
    assert_agrees(package.package, "--text", "w4 w9 w17", "--max-tokens", 9)
