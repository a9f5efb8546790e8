"""Swift cuts up a picture as Python does, and writes Python's text about it."""

import json
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image

import mil_lower
from mil_lower.workflow.tiling import Tiling
from scripts.small_vision_language import photo, save_small
from tests.swift.building import assert_agrees, program, run, written

pytestmark = pytest.mark.swift

TILE = """
struct Case: Decodable { let tiling: Tiling, width: Int, height: Int, pixels: [UInt8] }
for each: Case in try ModelDescription.decoded(FileHandle.standardInput.readDataToEndOfFile()) as [Case] {
    let picture = try Picture(width: each.width, height: each.height, pixels: each.pixels)
    let grid = each.tiling.grid(of: picture, slots: 20)
    let cells = try each.tiling.cells(of: picture, in: grid, by: .lanczos)
    let kept = each.tiling.rule == .canvas ? each.tiling.kept(of: picture, in: grid, side: 5) : []
    print([grid.width, grid.height] + kept + cells.flatMap(\\.pixels).map(Int.init))
}
"""
CHAT = """
let model = try await LanguageModel.load(from: URL(fileURLWithPath: CommandLine.arguments[1]))
let pictures = try CommandLine.arguments.dropFirst(2).map { try Picture(contentsOf: URL(fileURLWithPath: $0)) }
for order in [[0, 1], [0, 2], [2, 1]] {
    let chat = [
        ChatMessage(.user, "What is this?", pictures: [pictures[order[0]]]), ChatMessage(.assistant, "A cat."),
        ChatMessage(.user, "And this?", pictures: [pictures[order[1]]]),
    ]
    let text = try await model.stream(chat: chat, maxTokens: 6).reduce("", +)
    print(String(decoding: try JSONEncoder().encode(text), as: UTF8.self))
}
"""


def test_every_rule_gives_the_same_cells():
    rng, cases, want = np.random.default_rng(0), [], []
    tilings = [Tiling("cover", 4, 16, overview="last"), Tiling("ratio", 6, 6, 1, "first"), Tiling("area", 4, 300, 50)]
    tilings += [Tiling("full", 4, 300), Tiling("longest", 4, 18)]
    tilings += [Tiling("canvas", 8, overview="first", choices=[[1, 2], [2, 1], [2, 2], [1, 1], [3, 1]])]
    for tiling in tilings * 40:
        width, height = rng.choice([*range(1, 50), *[6, 12, 24] * 8], 2).tolist()
        image = Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))
        grid = tiling.grid(image.size, 20)
        kept = tiling.kept(image.size, grid, 5) if tiling.choices else []
        want.append([*grid, *kept, *np.ravel(tiling.cells(image, grid, "lanczos")).tolist()])
        cases.append({"tiling": asdict(tiling), "width": width, "height": height, "pixels": list(image.tobytes())})
    assert list(map(json.loads, run(program(TILE), input=json.dumps(cases)).splitlines())) == want


@pytest.mark.torch
@pytest.mark.parametrize(
    "model_type", ["idefics3", "qwen3_vl", "gemma3", "blip", "llava_next", "mistral3", "paligemma"]
)
def test_the_text_is_pythons(model_type, tmp_path):
    if model_type == "mistral3":
        pytest.importorskip("torchvision")  # For its processor.
    _, processor = save_small(tmp_path / "model", model_type)
    mil_lower.convert(tmp_path / "model", package := tmp_path / "m.mlpackage", context=256, precision="fp16")
    files = [tmp_path / f"{number}.png" for number in range(3)]
    for file, picture in zip(files, (photo(), photo(90, 200), photo(90, 200, mirrored=True)), strict=True):
        picture.save(file)
    assert_agrees(package, "--inputs", files[0], "--text", "What is it?", "--max-tokens", 6)
    if processor.chat_template:
        want = []
        for first, second in ((0, 1), (0, 2), (2, 1)):
            chat = [_asking(files[first], "What is this?"), {"role": "assistant", "content": "A cat."}]
            answer = mil_lower.pipeline(package)([*chat, _asking(files[second], "And this?")], max_new_tokens=6)
            want.append(answer[0]["generated_text"][-1]["content"])
        assert list(map(json.loads, run(program(CHAT), package, *files, **written(package)).split("\n")[:3])) == want


def _asking(file, text):
    return {"role": "user", "content": [{"type": "image", "image": file}, {"type": "text", "text": text}]}
