"""The functions beside `prefill` and `decode`, with the cache as state and passed in, against transformers."""

import itertools
import json
import shutil
from collections import defaultdict

import numpy as np
import pytest

import mil_lower
from mil_lower.conversion.members import read_members
from mil_lower.conversion.options import Options
from mil_lower.device import validate_on_device as script
from mil_lower.package.manifest import KEY, read_manifest
from mil_lower.package.reading import read_package
from mil_lower.package.swift import swift_example
from mil_lower.placement.eligibility import PRODUCTS
from mil_lower.placement.plan import plan_program
from mil_lower.runtime.model import interpreter_for
from tests.converters.checkpoint import tiny
from tests.mil_lower.device import stand_in
from tests.support import parse, snr_db

CONTEXT = 530
FUNCTIONS = ["prefill", "decode", "fill", "fill_256", "decode_256", "decode_512"]
IDS = np.random.default_rng(2).integers(70, size=CONTEXT).tolist()
# Biased keys, and one layer with a window and one without.
QWEN = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "max_position_embeddings": 1024}
QWEN |= {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rng, sizes = np.random.default_rng(3), {"q": 32, "k": 16, "v": 16}
    biases = {
        f"model.layers.{layer}.self_attn.{part}_proj.bias": rng.normal(0, 0.3, size).astype(np.float32)
        for layer in range(2)
        for part, size in sizes.items()
    }
    tensors = {name: tensor / (1 + ("proj" in name)) for name, tensor in tiny.weights().items()}
    return tiny.write(tmp_path_factory.mktemp("qwen"), tensors | biases, **QWEN)


@pytest.fixture(scope="module")
def logits_of(folder):
    import torch
    import transformers

    net = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    return lambda ids: net(torch.tensor([ids])).logits[0].detach().numpy()


@pytest.fixture(scope="module", params=["state", "io"])
def cache(request):
    return request.param


@pytest.fixture(scope="module")
def package(folder, cache):
    path = folder / f"{cache}.mlpackage"
    mil_lower.convert(folder, path, context=CONTEXT, cache=cache, precision="fp16")
    return path


class App:
    """Calls a package as the docs describe."""

    def __init__(self, package, cache):
        self.model = mil_lower.load(package, runtime="simulator")
        self.held = None if cache == "state" else np.zeros((2, 2, 2, CONTEXT, 8), np.float16)

    def call(self, function, ids, position):
        padding = [0] * (64 - len(ids)) * ("fill" in function)
        inputs = {"input_ids": [ids + padding], "position": [position]}
        if self.held is None:
            return self.model.predict(inputs, function=function)
        keys, values = self.held[..., : int(function.partition("_")[2] or CONTEXT), :]
        found = self.model.predict(inputs | {"key_cache": keys, "value_cache": values}, function=function)
        rows = np.stack([found["new_keys"], found["new_values"]])
        self.held[..., position : position + len(ids), :] = rows[..., : len(ids), :]
        return found


@pytest.mark.torch
def test_each_function_up_to_its_last_position(package, cache, logits_of):
    app, want, at = App(package, cache), logits_of(IDS), 0
    app.call("prefill", IDS[:-65:-1], 0)  # What an earlier sequence left must not show.
    for function, count in [
        *[("fill_256", 5), ("decode_256", 1), ("prefill", 58), ("fill_256", 64), ("fill", 64), ("fill_256", 63)],
        *[("decode_256", 1), ("decode_512", 1), *[("fill", 64)] * 3, ("prefill", 62), ("decode_512", 1)],
        *[("decode", 1), ("fill", 10), ("prefill", 6), ("decode", 1)],
    ]:
        found = app.call(function, IDS[at : at + count], at)
        assert ("logits" in found) != function.startswith("fill")
        if "logits" in found:
            assert snr_db(found["logits"][0, :count], want[at : at + count]) > 44, (function, at)
        at += count
    assert at == CONTEXT


@pytest.mark.torch
@pytest.mark.parametrize(
    ("length", "calls"),
    [
        (1, ["decode_256"] * 3),
        (255, ["fill_256"] * 4 + ["decode_256", "decode_256", "decode_512"]),
        (512, ["fill_256"] * 4 + ["fill"] * 4 + ["decode_512", "decode", "decode"]),
        (530, ["fill_256"] * 4 + ["fill"] * 5 + ["decode"]),
    ],
)
def test_generate_calls_the_cheapest_functions(package, logits_of, monkeypatch, length, calls):
    model, called = mil_lower.load(package, runtime="simulator"), []
    predict = model.predict
    monkeypatch.setattr(
        model, "predict", lambda *a, function: called.append(function) or predict(*a, function=function)
    )
    new = list(itertools.islice(interpreter_for(model).tokens(IDS[:length]), 3))
    assert new == logits_of(IDS[:length] + new[:-1])[length - 1 :].argmax(-1).tolist()
    assert called == calls


@pytest.mark.parametrize(
    ("function", "position", "message"),
    [
        ("decode_256", 256, "up to 255, not 256: call 'decode_512'"),
        ("fill_256", 193, "up to 192, not 193: call 'fill'"),
    ],
)
def test_a_position_beyond_a_functions_reach(package, cache, function, position, message):
    with pytest.raises(mil_lower.InvalidError, match=message):
        App(package, cache).call(function, [1], position)


def test_each_function_is_one_run_of_eligible_ops(package):
    plans = plan_program(read_package(package).program)
    assert sorted(plan.function for plan in plans) == sorted(FUNCTIONS)
    for plan in plans:
        products = [index for index, (op, *_) in enumerate(plan.ops) if op.type in PRODUCTS]
        between = plan.ops[products[0] : products[-1]]
        assert [op.type for op, obstacle, *_ in between if obstacle] == []
        # Only masks are spread out (rule A22), and never the keys of a group.
        assert all(len(op.outputs[0].shape) <= 2 for op, *_ in plan.ops if op.type == "tile")


def test_more_functions_store_no_more_weights(folder, package):
    size = (package / "Data/com.apple.CoreML/weights/weight.bin").stat().st_size
    weights, tables = (folder / "model.safetensors").stat().st_size / 2, 4 * (CONTEXT + 63) * 4 * 2
    assert size < 1.5 * (weights + tables)


def test_an_origin_holds_the_same_ops_in_every_function(folder, cache):
    ops = {}
    for name, graph in read_members(folder, Options.of(context=CONTEXT, cache=cache), None, None)[0].graphs.items():
        ops[name] = defaultdict(list)
        for node in graph.nodes:
            ops[name][node.origin].append(node.op)
    for name, by_origin in ops.items():
        assert None not in by_origin
        whole = ops["prefill" if "fill" in name else "decode"]
        differing = [at.name for at in by_origin if by_origin[at] != whole[at] and at.op_type != "Cache"]
        assert differing in ([], ["next_position"])


def test_verify_and_its_kit_call_every_function(folder, package, tmp_path, monkeypatch):
    assert mil_lower.verify(folder, package, runtime="simulator", kit=tmp_path / "kit").passed
    assert {case["function"] for case in script.read_manifest(tmp_path / "kit")["cases"]} == set(FUNCTIONS)
    stand_in.install(monkeypatch)
    options = script.parse_arguments([str(tmp_path / "kit"), "--runs", "1"])
    assert script.check_unit(options, "CPU_ONLY", tmp_path)["status"] == "passed"


@pytest.mark.parametrize("function", FUNCTIONS[2:])
def test_verify_finds_a_fault_in_one_function(folder, package, tmp_path, function):
    file = shutil.copytree(package, tmp_path / "m.mlpackage") / "Data/com.apple.CoreML/model.mlmodel"
    spec = read_package(package).spec
    code = spec.mlProgram.functions[function]
    next(op for op in code.block_specializations[code.opset].operations if op.type == "tanh").type = "sigmoid"
    file.write_bytes(spec.SerializeToString())
    assert not mil_lower.verify(folder, tmp_path / "m.mlpackage", runtime="simulator").passed


def test_a_decoder_that_just_meets_its_goal_gets_no_fp32(folder, tmp_path):
    first = mil_lower.convert(folder, tmp_path / "a.mlpackage", context=128)
    goal = first.verification.outputs["logits"].snr_db - 1
    second = mil_lower.convert(folder, tmp_path / "b.mlpackage", context=128, min_snr=goal)
    assert (second.precision, second.verification.passed) == ("fp16", True)


def test_the_swift_passes_the_cache_as_the_package_wants_it(package, cache):
    text = swift_example(package, read_package(package).spec)
    assert text.count("makeState()") == (cache == "state")
    assert ('["key_cache"] = try MLMultiArray(shape: [2, 2, 256, 8], dataType: .float16)' in text) == (cache == "io")


def test_the_cache_option_is_checked(folder, tmp_path):
    with pytest.raises(mil_lower.InvalidError, match="not one of state, io"):
        mil_lower.convert(folder, tmp_path / "m.mlpackage", cache="disk")
    with pytest.raises(mil_lower.InvalidError, match="--cache is for language-model checkpoints"):
        mil_lower.convert(parse("(float[2] x) => (float[2] y) {y = Relu(x)}"), tmp_path / "m.mlpackage", cache="io")


@pytest.mark.parametrize(
    "damage",
    [{"functions": []}, {"functions": [3]}, {"kind": "Loop"}, {"context": "530"}, {"start": [70]}, {"vocab": 70}],
    ids=str,
)
def test_a_damaged_workflow(package, damage):
    saved = read_package(package)
    data = json.loads(saved.spec.description.metadata.userDefined[KEY])
    data["models"][0]["workflow"]["stages"][0] |= damage
    saved.spec.description.metadata.userDefined[KEY] = json.dumps(data)
    with pytest.raises(mil_lower.InvalidError, match="damaged"):
        read_manifest(saved)
