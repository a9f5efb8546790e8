"""Models that are written as a folder of packages."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import mil_lower
from mil_lower import graph as g
from mil_lower.cli.group import cli
from mil_lower.device import validate_on_device as script
from mil_lower.package import destination
from mil_lower.package.reading import read_package
from mil_lower.placement import cautions
from mil_lower.placement.plan import plan_program
from mil_lower.summary import summarize
from tests.converters.checkpoint import tiny
from tests.converters.hub.seq2seq.checkpoints import _BART, TEXT_MODELS, text_model, whisper
from tests.mil_lower.device import stand_in
from tests.support import assert_close, noise, snr_db

SIZE = 24_000  # Room for one layer of the tiny Llama.
WEIGHTS = [noise(48, 48, seed=seed) / 7 for seed in range(3)]


def layers(rows=2):
    net = g.Graph()
    x = net.input("x", "float32", (rows, 48))
    for weight in WEIGHTS:
        x = g.tanh(x @ weight)
    net.output("y", x)
    return net


def expected(x):
    for weight in WEIGHTS:
        x = np.tanh(x @ weight)
    return x


def write(path, **options):
    return Path(mil_lower.convert(layers(), path, **{"part_size": "6kB", "precision": "fp16"} | options).package)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("parts") / "llama")


@pytest.fixture(scope="module")
def summary(checkpoint):
    return mil_lower.convert(
        checkpoint, checkpoint.with_name("m.mlpackage"), context=80, part_size=SIZE, precision="fp16"
    )


def test_each_layer_has_a_package_with_one_state_between_the_table_and_the_head(summary):
    assert (Path(summary.package).name, list(summary.parts)) == ("m", [f"m_{n}.mlpackage" for n in (1, 2, 3, 4)])
    parts = read_package(summary.package).parts
    assert max(part.weight_bytes for part in parts) <= SIZE
    states = [{name: [s.name for s in own.state] for name, own in part.program.descriptions.items()} for part in parts]
    assert states[0] == {"prefill": [], "decode": [], "fill": []}
    assert states[2] == {name: ["key_value_cache_3"] for name in ("prefill", "decode", "fill")}
    assert states[3] == {"prefill": [], "decode": []}
    assert [{plan.fewest_segments for plan in plan_program(p.program)} for p in parts] == [{0}, {1}, {1}, {1}]


def test_the_summary_gives_each_feature_once(summary):
    assert [" ".join(line.split()) for line in str(summary).splitlines()[1:10]] == [
        "functions: prefill, decode, fill",
        "input input_ids MLMultiArray Int32 [1, 64] in prefill, fill",
        "input input_ids MLMultiArray Int32 [1, 1] in decode",
        "input position MLMultiArray Int32 [1]",
        "state key_value_cache_2 MLState Float16 [2, 2, 160, 32]",
        "state key_value_cache_3 MLState Float16 [2, 2, 160, 32]",
        "output logits MLMultiArray Float32 [1, 64, 70] in prefill",
        "output logits MLMultiArray Float32 [1, 1, 70] in decode",
        "output next_position MLMultiArray Int32 [1] in fill",
    ]


def test_the_size_of_a_token_table_does_not_matter_to_the_neural_engine(summary, monkeypatch):
    monkeypatch.setattr(cautions, "_MOST_BYTES_ON_IOS", 1000)
    assert ["N20" in str(summarize(part)) for part in read_package(summary.package).parts] == [False, True, True, True]


@pytest.mark.parametrize("runtime", ["simulator", "coreml"])
def test_it_is_called_as_one_package_is(summary, runtime, monkeypatch):
    mac = stand_in.install(monkeypatch)
    model = mil_lower.load(f"{summary.package}.mlpackage", runtime=runtime)
    got = tiny.package_logits(model, tiny.IDS[:70], [64, 3])
    assert snr_db(got, tiny.reference(tiny.weights(), tiny.IDS[:70])) > 40
    assert len(mac.compiled) == (4 if runtime == "coreml" else 0)


def test_the_commands_take_the_folder(checkpoint, summary, tmp_path, monkeypatch):
    def command(*words):
        result = CliRunner().invoke(cli, [*map(str, words), "--json"])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    (token,) = command("generate", summary.package, "--ids", "5,6,7", "--max-tokens", 1)["ids"]
    assert token == tiny.reference(tiny.weights(), [5, 6, 7])[-1].argmax()
    found = command("inspect", summary.package)
    assert [feature["name"] for feature in found["inputs"][:2]] == ["input_ids", "position"]
    assert (found["broken_rules"], found["plans"]["decode"]["fewest_segments"]) == ([], 3)
    assert "part 2 of 4" in command("inspect", f"{summary.package}/m_2.mlpackage")["notes"][0]
    assert command("verify", checkpoint, summary.package, "--kit", tmp_path / "kit", "--report", tmp_path / "r.html")
    stand_in.install(monkeypatch)
    result = script.check_unit(script.parse_arguments([str(tmp_path / "kit"), "--runs", "1"]), "CPU_AND_GPU", tmp_path)
    assert result["status"] == "passed"
    assert "lm_head" in str(result["ops"])


@pytest.mark.slow
def test_verify_finds_wrong_weights_in_one_part(checkpoint, summary, tmp_path):
    folder = shutil.copytree(summary.package, tmp_path / "m")
    extent = max(read_package(folder).parts[2].check_weights().values(), key=lambda one: one.size)
    with extent.path.open("r+b") as file:
        file.seek(extent.start)
        file.write(bytes(extent.size))
    result = mil_lower.verify(checkpoint, folder, runtime="simulator")
    assert not result.passed
    assert "layers.1" in str(result)


@pytest.mark.parametrize("options", [{"cache": "io"}, {"weights": "int8", "part_size": 14_000}], ids=str)
def test_other_options(checkpoint, tmp_path, options):
    summary = mil_lower.convert(checkpoint, tmp_path / "m.mlpackage", **{"context": 16, "part_size": SIZE} | options)
    assert len(summary.parts) > 2
    assert summary.verification.passed


@pytest.mark.parametrize("rows", [g.dim("t", 1, 9), g.dim("t", choices=[1, 3, 9])], ids=["range", "list"])
def test_flexible_sizes(rows, tmp_path):
    summary = mil_lower.convert(layers(rows), tmp_path / "m.mlpackage", part_size="6kB")
    assert (len(summary.parts), summary.target) == (3, "iOS16")
    assert snr_db(mil_lower.load(summary.package).predict({"x": noise(3, 48)})["y"], expected(noise(3, 48))) > 50


def test_a_picture_goes_into_the_first_part_and_a_label_comes_from_the_last(tmp_path):
    net = g.Graph()
    x = net.input("photo", "float32", (1, 3, 4, 4)).reshape(1, 48)
    net.output("scores", g.tanh(x @ WEIGHTS[0]) @ WEIGHTS[1])
    labels, photo = [f"c{n}" for n in range(48)], np.arange(48, dtype=np.uint8).reshape(4, 4, 3) * 5
    summary = mil_lower.convert(net, tmp_path / "m.mlpackage", images={"photo": "RGB"}, labels=labels, part_size="6kB")
    want = np.tanh(photo.transpose(2, 0, 1).ravel() / 255 @ WEIGHTS[0]) @ WEIGHTS[1]
    assert len(summary.parts) == 2
    assert mil_lower.pipeline(summary.package)(photo)[0]["label"] == labels[want.argmax()]


@pytest.mark.torch
@pytest.mark.parametrize("cache", ["state", "io"])
@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "whisper"])
def test_an_encoders_results_are_stored_in_the_part_that_reads_them(name, cache, tmp_path, monkeypatch):
    monkeypatch.setitem(TEXT_MODELS, name, TEXT_MODELS.get(name, {}) | {"d_model": 64, "d_kv": 32, "d_ff": 64})
    monkeypatch.setitem(_BART, "d_model", 64)
    folder = whisper(tmp_path) if name == "whisper" else text_model(tmp_path, name)
    size = 500_000 if name == "whisper" else 110_000
    summary = mil_lower.convert(folder, tmp_path / "m.mlpackage", part_size=size, cache=cache, context=20)
    assert len(summary.parts) > 2
    assert summary.verification.passed
    assert max(len(f.state) for p in read_package(summary.package).parts for f in p.program.descriptions.values()) <= 1


def test_a_size_that_cannot_be_met_is_refused(tmp_path):
    with pytest.raises(mil_lower.InvalidError, match=r"4\.9 kB of its weights must stay together"):
        write(tmp_path / "m.mlpackage", part_size="4kB")
    assert not list(tmp_path.iterdir())


def test_a_target_that_only_the_parts_miss_is_blamed_on_them(tmp_path):
    net = layers(g.dim("t", choices=[1, 3]))
    net.output("sum", net.outputs["y"] + net.inputs["x"])
    with pytest.raises(mil_lower.UnsupportedError, match=r"in one of its parts, .* needs iOS18.* --part-size"):
        mil_lower.convert(net, tmp_path / "m.mlpackage", part_size="6kB", target="iOS16")


def test_the_parts_of_another_destination_are_left_alone(tmp_path):
    other = write(tmp_path / "m-parts.mlpackage")
    with pytest.raises(mil_lower.InvalidError, match="does not exist"):
        mil_lower.load(tmp_path / "m.mlpackage")
    assert write(tmp_path / "m.mlpackage").name == "m"
    write(tmp_path / "m.mlpackage", part_size="1MB", force=True)
    assert len(read_package(other).parts) == 3


def test_parts_that_were_moved_to_another_disk_are_replaced_there(tmp_path, monkeypatch):
    disk, rename = tmp_path / "disk", os.rename
    (tmp_path / "m").symlink_to(write(disk / "m.mlpackage"))

    def within_a_disk(old, new):
        if Path(old).is_relative_to(disk) != Path(new).is_relative_to(disk):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(old, new)

    monkeypatch.setattr(os, "rename", within_a_disk)
    monkeypatch.setattr(destination, "_exchange", lambda first, second: False)
    write(tmp_path / "m.mlpackage", part_size="11kB", force=True)
    assert ((tmp_path / "m").is_symlink(), len(read_package(disk / "m").parts)) == (True, 2)


def test_a_dangling_link_does_not_hide_the_parts(tmp_path):
    (tmp_path / "m.mlpackage").symlink_to(tmp_path / "gone.mlpackage")
    assert write(tmp_path / "m.mlpackage") == read_package(tmp_path / "m.mlpackage").path


def test_a_conversion_replaces_the_earlier_one_whatever_its_form(tmp_path):
    path = tmp_path / "m.mlpackage"
    for size, left in (("1MB", "m.mlpackage"), ("6kB", "m"), ("11kB", "m"), ("1MB", "m.mlpackage")):
        if list(tmp_path.iterdir()):
            with pytest.raises(mil_lower.InvalidError, match="pass --force"):
                write(path, part_size=size)
        write(path, part_size=size, force=True)
        assert [entry.name for entry in tmp_path.iterdir()] == [left]
        assert_close(
            mil_lower.load(path).predict({"x": noise(2, 48)})["y"], expected(noise(2, 48)), 1e-2, terms=np.ones((2, 48))
        )


def test_nothing_of_the_users_is_replaced(tmp_path):
    (tmp_path / "m").mkdir()
    (tmp_path / "m/notes.txt").write_text("mine")
    folder = write(tmp_path / "m.mlpackage", force=True)
    assert folder.name == "m-parts"
    assert read_package(tmp_path / "m.mlpackage").path == folder
    for stray in (folder / "notes.txt", folder / "m_1.mlpackage/notes.txt", folder / "other.mlpackage"):
        stray.write_text("mine")
        with pytest.raises(mil_lower.InvalidError, match=f"{stray.name}, which is not part of a package"):
            write(tmp_path / "m.mlpackage", force=True)
        stray.unlink()
    assert (tmp_path / "m/notes.txt").read_text() == "mine"


def test_a_missed_goal_leaves_the_earlier_parts(tmp_path):
    before = {file: file.read_bytes() for file in write(tmp_path / "m.mlpackage").rglob("*") if file.is_file()}
    with pytest.raises(mil_lower.GoalError):
        write(tmp_path / "m.mlpackage", part_size="11kB", min_snr=120, force=True)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before


def test_parts_that_are_missing_mixed_or_alone(tmp_path):
    folder, other = write(tmp_path / "a/m.mlpackage"), write(tmp_path / "b/m.mlpackage", part_size="7kB")
    with pytest.raises(mil_lower.InvalidError, match="only part 2 of 3 of a model: give the folder"):
        mil_lower.verify(layers(), folder / "m_2.mlpackage")
    shutil.rmtree(folder / "m_2.mlpackage")
    with pytest.raises(mil_lower.InvalidError, match=r"lacks its part m_2\.mlpackage"):
        mil_lower.load(folder)
    (other / "m_2.mlpackage").rename(folder / "m_2.mlpackage")
    with pytest.raises(mil_lower.InvalidError, match=r"m_2\.mlpackage is not part 2 of the model"):
        mil_lower.load(folder)
    for text in ("", "[]", '{"parts": ["../b/m/m_1.mlpackage"], "mil_lower": {"functions": {}}}'):
        (folder / "parts.json").write_text(text)
        with pytest.raises(mil_lower.InvalidError, match=r"damaged|outside its folder"):
            mil_lower.load(folder)
