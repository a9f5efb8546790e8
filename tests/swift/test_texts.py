"""Swift finds each token's place in a text as the tokenizers library does, and gives Python's answers for texts."""

import itertools
import json
import unicodedata

import pytest
from huggingface_hub import hf_hub_download

import mil_lower
from mil_lower.generation.text import Tokenizer
from mil_lower.swift_package.tokenizer import tokenizer_facts
from tests.converters.hub import tiny
from tests.mil_lower.answering.test_texts import LONG, TEXT, bert
from tests.swift.building import assert_agrees, predict, program, roughly, run, written

pytestmark = pytest.mark.swift

SENTENCES = [
    "Angela Merkel's office (in Berlin) didn't reply to O'Brien on 3.5.2021, at 10:45.",
    "Zoë and François flew from São Paulo to Łódź; İstanbul came next — ½ a day later.",
    "東京タワー is in Tokyo, 서울 is Seoul, and Москва is Moscow.",
    "I ❤️ a😀b b and 🧑‍🚀 too, for $1,200.50 at example.com/a_b?x=1",
    "  Two  spaces,\ta tab\nand a line.\r\n\r\nThe ﬁnal cafe\u0301 is\u00a0STRASSE or Straße. ",
]
LOCATE = """
struct Given: Decodable { let spelling: Spelling, text: String, ids: [Int], spellings: [String] }
for each in try ModelDescription.decoded(FileHandle.standardInput.readDataToEndOfFile()) as [Given] {
    let tokens = each.spelling.locate(each.ids.map { Token(id: $0) }, spelled: each.spellings, in: each.text)
    print(tokens.map { [$0.word, $0.start, $0.end] })
}
"""


def located(tokenizer, texts):
    """For each text: ours and theirs of each token's word, start and end."""
    spelling, rows = tokenizer_facts(tokenizer)["spelling"], [tokenizer.tokens(text, None, False) for text in texts]
    ids = [[token.id for token in row] for row in rows]
    given = [
        {"spelling": spelling, "text": text, "ids": row, "spellings": list(map(tokenizer.spelling, row))}
        for text, row in zip(texts, ids, strict=True)
    ]
    ours = map(json.loads, run(program(LOCATE), input=json.dumps(given)).splitlines())
    return zip(ours, ([[token.word, token.start, token.end] for token in row] for row in rows), strict=True)


@pytest.mark.download
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "google-bert/bert-base-multilingual-cased",
        "FacebookAI/roberta-base",
        "openai-community/gpt2",
        "FacebookAI/xlm-roberta-base",
        "google/flan-t5-small",
    ],
)
def test_places_of_tokens(name):
    with open(hf_hub_download(name, "tokenizer.json"), "rb") as file:
        tokenizer = Tokenizer({"tokenizer.json": file.read()})
    for text, (ours, theirs) in zip(SENTENCES, located(tokenizer, SENTENCES), strict=True):
        spellings = [tokenizer.spelling(token.id) for token in tokenizer.tokens(text, None, False)]
        # A token that is only a space has no letters to be found by. The library drops a last mark from a place.
        kept = [at for at, spelling in enumerate(spellings) if spelling != "▁" and text[slice(*theirs[at][1:])].strip()]
        got, want = ([places(text, *row[at][1:]) for at in kept] for row in (ours, theirs))
        assert got == want
        got, want = ([row[a][0] == row[b][0] for a, b in itertools.pairwise(kept)] for row in (ours, theirs))
        assert got == want


def places(text, start, end):
    return [
        at for at in range(start, end) if not text[at].isspace() and unicodedata.category(text[at]) not in ("Mn", "Cf")
    ]


def converted(folder, class_name, task=None, **settings):
    bert(folder, class_name, **settings)
    return tiny.converted(folder, task=task)[0].package


@pytest.mark.torch
def test_classes_pairs_and_zero_shot(tmp_path):
    package = converted(tmp_path, "BertForSequenceClassification", id2label={0: "no", 1: "entailment", 2: "maybe"})
    assert_agrees(package, "--text", TEXT)
    assert_agrees(package, "--text", LONG[:30], "--text", LONG)
    assert_agrees(package, "--text", LONG, "--label", "a", "--label", "b c", "--label", "d")
    assert_agrees(package, "--text", TEXT, "--label", "a")
    assert "not 3" in predict(package, *["--text", "a"] * 3, status=2)


@pytest.mark.torch
@pytest.mark.parametrize("task", ["sentence-similarity", "feature-extraction"])
def test_vectors(tmp_path, task):
    package = converted(tmp_path, "BertModel", task)
    (tmp_path / "long.txt").write_text(f"\ufeff{LONG}\r\n", encoding="utf-8")
    assert_agrees(package, "--text", TEXT)
    assert_agrees(package, "--inputs", tmp_path / "long.txt")


@pytest.mark.torch
def test_masks(tmp_path):
    package = converted(tmp_path, "BertForMaskedLM")
    for text in ("a [MASK] .", "[MASK] b [MASK]", f"{LONG} [MASK] {LONG}"):
        assert_agrees(package, "--text", text)
    assert "has no [MASK]" in predict(package, "--text", "a", status=2)


@pytest.mark.torch
def test_questions(tmp_path):
    package = converted(tmp_path, "BertForQuestionAnswering")
    for question, context in (("a b", TEXT), ("c", LONG), (LONG, LONG)):
        assert_agrees(package, "--text", question, "--text", context)


@pytest.mark.torch
def test_entities(tmp_path):
    source = """
    let model = try await TokenClassifier.load(from: URL(fileURLWithPath: CommandLine.arguments[1]))
    for grouping: TokenClassifier.Grouping in [.simple, .first, .average, .max] {
        for one in try await model.entities(in: CommandLine.arguments[2], grouping: grouping, stride: 5) {
            print("[\\"\\(one.label)\\", \\(one.score), \\"\\(one.word)\\", \\(one.start), \\(one.end)]")
        }
    }
    """
    package = converted(tmp_path, "BertForTokenClassification", id2label={0: "O", 1: "B-X", 2: "I-X", 3: "I-Y"})
    assert assert_agrees(package, "--text", TEXT)
    find, strategies = mil_lower.pipeline(package), ("simple", "first", "average", "max")
    want = [list(one.values()) for name in strategies for one in find(LONG, aggregation_strategy=name, stride=5)]
    got = run(program(source), package, LONG, **written(package)).splitlines()
    assert list(map(json.loads, got)) == roughly(want)
