import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import mil_lower
from mil_lower.apple import ct
from mil_lower.converters.checkpoint.model import read_checkpoint
from mil_lower.converters.source import Request
from mil_lower.package.reading import read_package
from tests.converters.checkpoint import tiny
from tests.mil_lower.device import stand_in
from tests.support import snr_db


def load(folder, **options):
    summary = mil_lower.convert(folder, folder / "m.mlpackage", **options)
    return mil_lower.load(summary.package, runtime="simulator")


def worst_row(got, want):
    return min(map(snr_db, got, want))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def model(folder):
    return load(folder, context=100)


@pytest.fixture(scope="module")
def precise(tmp_path_factory):
    """Beyond plain fp16, so that a small fault in the cache shows."""
    return load(tiny.write(tmp_path_factory.mktemp("precise")), context=100, min_snr=52)


@pytest.mark.parametrize("runs", [[], [5], [64, 6], [64, 36], [3, 64, 32, 1]], ids=str)
def test_the_whole_context_is_usable_from_any_position(precise, runs):
    ids = tiny.IDS[:100]
    assert worst_row(tiny.package_logits(precise, ids, runs), tiny.reference(tiny.weights(), ids)) > 38


# On this model transformers' own fp16 gives 47 dB, and 32 dB in its worst row.
@pytest.mark.parametrize(
    ("options", "least"),
    [({"precision": "fp32"}, 55), ({"precision": "fp16"}, 44), ({"attention_tile": 40, "min_snr": 48}, 48)],
)
def test_other_options(tmp_path, options, least):
    ids = tiny.IDS[:70]
    got = tiny.package_logits(load(tiny.write(tmp_path), context=70, **options), ids, [64, 2])
    assert snr_db(got, tiny.reference(tiny.weights(), ids)) > least


@pytest.mark.parametrize("context", [1, 2, 9])
def test_a_context_shorter_than_a_chunk(tmp_path, context):
    ids = tiny.IDS[:context]
    got = tiny.package_logits(load(tiny.write(tmp_path), context=context), ids, [max(context - 1, 1)], chunk=context)
    assert worst_row(got, tiny.reference(tiny.weights(), ids)) > 38


def test_the_same_calls_drive_core_ml(model, folder, monkeypatch):
    stand_in.install(monkeypatch)
    got = tiny.package_logits(mil_lower.load(folder / "m.mlpackage", runtime="coreml"), tiny.IDS[:8], [5])
    assert worst_row(got, tiny.reference(tiny.weights(), tiny.IDS[:8])) > 38


def test_coremltools_reads_the_functions_back(model, folder):
    from coremltools.converters.mil.frontend.milproto.load import load as rebuild

    saved = ct.models.MLModel(str(folder / "m.mlpackage"), skip_model_load=True, function_name="decode")
    program = rebuild(saved.get_spec(), saved.get_spec().specificationVersion, saved.weights_dir)
    shapes = {name: function.outputs[0].shape for name, function in program.functions.items()}
    assert shapes == {"prefill": (1, 64, 70), "decode": (1, 1, 70), "fill": (1,)}


def test_activations_beyond_fp16_need_no_samples(tmp_path):
    tensors = tiny.weights()
    for name, gain in {
        "mlp.gate_proj": 300,
        "mlp.up_proj": 300,
        "self_attn.v_proj": 1e3,
        "self_attn.o_proj": 99,
    }.items():
        tensors[f"model.layers.0.{name}.weight"] *= gain
    got = tiny.package_logits(load(tiny.write(tmp_path, tensors), context=64), tiny.IDS[:12], [8])
    assert worst_row(got, tiny.reference(tensors, tiny.IDS[:12])) > 38


def test_a_few_tokens_that_magnify_rounding_cost_no_fp32(tmp_path):
    tensors, ids = tiny.weights(), tiny.IDS[:64]
    tensors["model.layers.0.mlp.up_proj.weight"][:3] *= 30
    tensors["model.layers.0.mlp.down_proj.weight"][5] *= 100
    summary = mil_lower.convert(tiny.write(tmp_path, tensors), tmp_path / "m.mlpackage", context=70)
    assert (summary.precision, summary.measurement.passed) == ("fp16", True)
    got = tiny.package_logits(mil_lower.load(summary.package, runtime="simulator"), ids, [64])
    assert snr_db(got, tiny.reference(tensors, ids)) > 35


def test_functions_share_one_cache_and_one_copy_of_each_weight(model, folder):
    spec = read_package(folder / "m.mlpackage").spec
    blobs = []
    for entry in spec.description.functions:
        states = {state.name: list(state.type.stateType.arrayType.shape) for state in entry.state}
        assert states == {"key_value_cache": [4, 2, 192, 32]}
        function = spec.mlProgram.functions[entry.name]
        operations = function.block_specializations[function.opset].operations
        assert sum(op.type == "write_state" for op in operations) == 4
        values = [op.attributes["val"] for op in operations if op.type == "const"]
        shapes = [[dim.constant.size for dim in value.type.tensorType.dimensions] for value in values]
        blobs += [v.blobFileValue.offset for v, shape in zip(values, shapes, strict=True) if shape == [70, 32]]
    assert model.functions == ["prefill", "decode", "fill"]
    assert len(blobs) >= 2
    assert len(set(blobs)) == 1
    assert str(folder) not in str(spec.description)


@pytest.mark.parametrize(
    ("token", "position", "message"),
    [(1, 100, "position 100 is outside the context"), (1, -1, "position -1"), (70, 0, "token id 70"), (-1, 0, "id -1")],
)
def test_predict_refuses_what_is_out_of_range_and_leaves_the_state(model, token, position, message):
    state = model.make_state()
    with pytest.raises(mil_lower.InvalidError, match=message):
        model.predict({"input_ids": [[token]], "position": [position]}, state, function="decode")
    assert not state.read_state("key_value_cache").any()


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_shards_of_half_floats(tmp_path, dtype):
    tensors = {name: tensor.astype(dtype) for name, tensor in tiny.weights().items()}
    (tiny.write(tmp_path) / "model.safetensors").unlink()
    places = {name: f"part-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    prefill = read_checkpoint(tmp_path, Request(context=8)).functions["prefill"]
    got = prefill.evaluate({"input_ids": [tiny.IDS[:8]], "position": [0]})["logits"][0]
    assert worst_row(got, tiny.reference(tensors, tiny.IDS[:8])) > 45

    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(mil_lower.InvalidError, match=r"missing: part-1\.safetensors"):
        read_checkpoint(tmp_path, Request())
