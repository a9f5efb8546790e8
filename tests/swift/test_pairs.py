"""Swift gives Python's answers for a picture with texts, and with taps."""

import json

import pytest

from scripts.small_pairs import clip_tokenizer
from tests.converters.hub.test_pairs import made
from tests.swift.building import assert_agrees, command, predict, program, run, written

pytestmark = [pytest.mark.swift, pytest.mark.torch]

TOKENIZE = """
let folder = ImageTextMatcher.models[0].folder
let tokenizer = try WordTokenizer(ImageTextMatcher.bundledDescription(), in: folder)!
for text in try JSONDecoder().decode([String].self, from: FileHandle.standardInput.readDataToEndOfFile()) {
    print(try tokenizer.encode(text, addSpecialTokens: true))
}
"""


@pytest.mark.parametrize("model_type", ["clip", "siglip"])
def test_classes_and_embeddings(model_type):
    folder, package = made(model_type)
    photo = ["--inputs", folder / "photo.png"]
    assert len(assert_agrees(package, *photo, "--label", "a cup", "--label", "the sea")) == 2
    assert_agrees(package, *(photo if model_type == "clip" else ["--text", "a long text " * 40]))


def test_clips_tokenizer():
    texts = [
        "",
        "The river's  water\nISN'T there...",
        "1984 × 2½",
        "Cre\u0300me brûlée, ΟΔΟΣ İ 東京 👩‍👩‍👧",
        "aaa!<|endoftext|>?x",
    ]
    got = run(program(TOKENIZE), input=json.dumps(texts), **written(made("clip")[1]))
    assert list(map(json.loads, got.splitlines())) == clip_tokenizer()(texts)["input_ids"]


@pytest.mark.parametrize("model_type", ["sam", "sam2_video"])
def test_masks(model_type):
    folder, package = made(model_type)
    photo = ["--inputs", folder / "photo.png"]
    prompt = ["--point", "100,85", "--point", "20,20.5,0", "--box", "60,-9,150,130"][: 6 if model_type == "sam" else 2]
    got, want = predict(package, *photo, *prompt), command("run", package, *photo, *prompt)["answer"]
    assert got["scores"] == pytest.approx(want["scores"], abs=1e-5)
    assert got["masks"] == [pytest.approx(mask, abs=2) for mask in want["masks"]]
    assert "outside the picture" in predict(package, *photo, "--point", "161,5", status=2)
