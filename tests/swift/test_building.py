"""The written package builds and runs, and what only Apple's systems compile has the right types."""

import json
import re
import shutil

import pytest

import mil_lower
from mil_lower.apple import Model_pb2
from mil_lower.package.swift import swift_example
from mil_lower.swift_package.faces import CLASSES, EXAMPLES
from mil_lower.swift_package.writing import LIBRARY
from tests.mil_lower.device import packages
from tests.mil_lower.generation.test_pipeline import spelled
from tests.mil_lower.generation.vocabularies import ASSISTANT, END, USER, continuation
from tests.support import parse
from tests.swift.building import check_types_as_on_apple, command, run
from tests.test_docs import PAGES
from tests.test_stored_formats import FORMAT_1

pytestmark = pytest.mark.swift

BUNDLE = "import Foundation\nextension Bundle { static let module = Bundle.main }"
GIVEN = "url: URL, recordingURL: URL, photoURL: URL, tensor: Tensor, newSamples: [Float]"


def blocks(page):
    return re.findall(r"^```swift\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def as_functions(examples):
    """An example may leave its results unused."""
    bodies = [re.sub(r"^import .*", "", example, flags=re.MULTILINE) for example in examples]
    uses = ["".join(f"_ = {name}\n" for name in re.findall(r"^let (\w+)", body, re.MULTILINE)) for body in bodies]
    functions = (f"func example{k}({GIVEN}) async throws {{\n{body}\n{uses[k]}}}\n" for k, body in enumerate(bodies))
    return "import CoreML\nimport Foundation\n" + "".join(functions)


def test_a_package_under_any_name_builds_and_runs(package, tmp_path):
    package = shutil.copytree(package, tmp_path / '3 "é\\(exit(1))\n```.mlpackage')
    assert command("inspect", package, "--swift", tmp_path / "App")["module"] == "Model3Exit1Generation"
    run("swift", "build", "--package-path", tmp_path / "App", "-Xswiftc", "-warnings-as-errors")
    built, new = tmp_path / "App/.build/debug", spelled(continuation([4, 9, 7], 5))
    printed = run(built / "predict", package, "--text", "w4 w9 w7", "--max-tokens", 5)
    assert json.loads(printed) == [{"generated_text": f"w4 w9 w7{new}"}]
    assert run(built / "generate", "--cpu", package, "w4 w9 w7").startswith(new)
    reply = spelled(continuation([USER, 3, END, ASSISTANT], 3, END)).lstrip()
    assert run(built / "generate", "--chat", package, "w3").startswith(reply)


OWN_LOOPS = {
    "decoder": """let model = try await LanguageModel.load(from: url, computeUnits: .cpuOnly)
        var sampler = Sampler(.recommended)
        try model.prefill([1, 2])
        let scores = Limits(after: [1, 2, 3]).apply(to: try model.decode(3), after: model.tokens)
        model.rewind(to: min(sampler.sample(scores, after: model.tokens), LanguageModel.context))
        try model.generate(after: [1], maxTokens: 9, sampling: Sampling(topK: 0), endTokens: [2]) { print($0) }""",
    "bart": """let model = try await TextToTextModel.load(from: url)
        try model.encode([1, 2])
        print(try model.decode(TextToTextModel.startToken), model.stream("", language: "de", maxTokens: 1))
        try model.generate(from: [1], firstToken: 2, maxTokens: 9, sampling: .greedy) { print($0) }""",
    "whisper": """let model = try await SpeechModel.load(from: url)
        try model.encode(SpeechModel.samples(of: recordingURL))
        print(try SpeechModel.prompt(language: "en", timestamps: true).map(model.decode), SpeechModel.sampleRate)
        try model.transcribe([0], language: "en", sampling: .greedy) { print($0.start, $0.end, $0.tokens) }""",
    "two": "",
}


@pytest.mark.parametrize("name", OWN_LOOPS)
def test_the_written_sources_their_readme_and_a_loop_of_ones_own(name, tmp_path):
    module = command("inspect", FORMAT_1 / f"{name}.mlpackage", "--swift", tmp_path)["module"]
    sources = (tmp_path / "Sources" / module).rglob("*.swift")
    check_types_as_on_apple(*sources, BUNDLE, as_functions([*blocks(tmp_path / "README.md"), OWN_LOOPS[name]]))


def test_the_examples_of_the_docs_and_of_every_class(tmp_path):
    module = command("inspect", FORMAT_1 / "whisper.mlpackage", "--swift", tmp_path)["module"]
    others = [name for name in CLASSES if name not in ("SpeechModel", "TensorModel")]
    bundled = "".join(
        f"extension {name}: BundledTask {{ public static let models = SpeechModel.models }}\n" for name in others
    )
    examples = [f"let model = try await {face.name}.load(from: url)\n{face.call}" for face in EXAMPLES]
    examples += [block for page in PAGES for block in blocks(page)]
    sources = (tmp_path / "Sources" / module).rglob("*.swift")
    check_types_as_on_apple(*sources, f"{BUNDLE}\n{bundled}", as_functions(examples))


def test_the_check_reads_the_files_for_apple():
    with pytest.raises(AssertionError, match="value of type 'CoreMLEngine' has no member 'fly'"):
        check_types_as_on_apple(*LIBRARY.rglob("*.swift"), "func f(engine: CoreMLEngine) { engine.fly() }")


def test_the_printed_swift(tmp_path):
    detector = parse("(float[1, 3, 8, 8] x) => (float[1, 6, 32] y) <int64[3] s = {1, 6, 32}> {y = Reshape(x, s)}")
    settings = {"images": {"x": {}}, "labels": ["a", "b"], "precision": "fp32", "detector": "yolo"}
    paths = [make(tmp_path / make.__name__) for make in (packages.tally, packages.colour_classifier, packages.negative)]
    paths += [FORMAT_1 / "decoder.mlpackage", mil_lower.convert(detector, tmp_path / "d.mlpackage", **settings).package]
    printed = [command("inspect", path, "--swift")["swift"] for path in paths]
    spec = Model_pb2.Model(specificationVersion=9)
    spec.description.functions.add(name='de"code\n\\(undefined)').input.add(name='"').type.multiArrayType.shape.append(
        1
    )
    printed.append(swift_example(tmp_path / '"\\(undefined).mlpackage', spec).replace("let outputs1 =", "_ ="))
    check_types_as_on_apple(*(text.replace("func predict", "private func predict") for text in printed))
