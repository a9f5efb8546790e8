import io
import zipfile

import numpy as np
import pytest
import soundfile
from PIL import Image

import mil_lower
from mil_lower import graph as g
from mil_lower.apple import ct, mb
from mil_lower.package.manifest import Port, Signature
from mil_lower.package.pixels import Pixels
from mil_lower.package.reading import read_package
from mil_lower.samples.files import read_inputs
from tests.support import f32

PICTURE = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def taking(dims=None, **shapes):
    return Signature([Port(name, name, "float32", shape, shape) for name, shape in shapes.items()], dims=dims or {})


def taking_image(height, width, dims=None, order="RGB"):
    count = 1 if order == "GRAY" else 3
    signature = taking(dims, x=[height, width, count])
    signature.inputs[0].image = Pixels(order, "HWC", 1, [0] * count, [1] * count)
    return signature


@pytest.mark.parametrize(
    "given",
    ["both.npz", ["a=a.npy", "b=both.npz"], ["b=lr=3.npy", "a.npy"], ["lr=3.npy", "a.npz"], {"a": "a.npy", "b": [3]}],
)
def test_ways_to_name_the_arrays(given):
    np.savez("both.npz", a=[1.0, 2.0], b=[3])
    np.savez_compressed("a.npz", a=f32(1, 2))
    np.save("a.npy", f32(1, 2).astype(">f8"))
    np.save("lr=3.npy", f32(3))
    found = read_inputs(given, taking(a=[2], b=[1]))
    assert {name: (x.dtype, x.tolist()) for name, x in found.items()} == {"a": ("f4", [1, 2]), "b": ("f4", [3])}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("none.npz", "none.npz: there is no such file"),
        ("a.npy", "could be for 'a', 'b'"),
        (["a=a.npy", "a=a.npy"], "given twice"),
        (["a=a.npy", "c=a.npy"], r"missing \['b'\] and unknown \['c'\]. The model takes a: float32\[2\]"),
        (["a=a.npy", "b=a.npy"], r"'b' has shape \[2\], expected float32\[1\]"),
        ({"a": [1e300, 0], "b": [0]}, "does not fit in float32"),
        ("pickled.npz", "Pickled objects are never read"),
        ("cut.npz", "cut short"),
        ("empty.npz", "cut short"),
        ("huge.npz", "limit"),
        ("a=p.png", "convert with --image"),
        (np.zeros(2), "must be a mapping"),
    ],
)
def test_wrong_inputs_are_refused(given, message, tmp_path):
    np.save("a.npy", f32(1, 2))
    np.savez("pickled.npz", a=np.array([{}]))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "pickled.npz").read_bytes()[:-30])
    (tmp_path / "empty.npz").touch()
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (2**50,)}
    )
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.writestr("a.npy", header.getvalue())
    Image.fromarray(PICTURE).save("p.png")
    with pytest.raises(mil_lower.InvalidError, match=message):
        read_inputs(given, taking(a=[2], b=[1]))


def test_a_picture_of_an_allowed_size_is_not_touched(caplog):
    Image.fromarray(PICTURE).convert("RGBA").save("p.PNG")
    np.testing.assert_array_equal(read_inputs("p.PNG", taking_image("h", 6, {"h": "1..9"}))["x"], PICTURE)
    assert not caplog.text


def test_a_picture_of_another_size_is_cut_to_the_centre_with_a_note(caplog):
    Image.fromarray(PICTURE).save("p.png")
    np.testing.assert_array_equal(read_inputs("p.png", taking_image(4, 4))["x"], PICTURE[:, 1:5])
    assert "cut to the centre, from 6x4 to 4x4" in caplog.text


def test_a_picture_above_a_range_keeps_its_proportions():
    Image.new("RGB", (60, 40)).save("p.jpg")
    assert read_inputs("p.jpg", taking_image("h", "w", {"h": "1..30", "w": "1..30"}))["x"].shape == (20, 30, 3)


def test_a_photo_is_turned_upright():
    (exif := Image.Exif())[0x0112] = 6  # To be turned a quarter clockwise.
    Image.fromarray(PICTURE).save("p.png", exif=exif)
    np.testing.assert_array_equal(read_inputs("p.png", taking_image(6, 4))["x"], np.rot90(PICTURE, -1))


def test_16_bit_pixels_are_scaled_and_not_clipped():
    Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)).save("p.png")
    assert read_inputs("p.png", taking_image(1, 3, order="GRAY"))["x"].ravel().tolist() == [0, 100, 255]


def test_a_picture_for_another_tools_package():
    program = mb.program([mb.TensorSpec((1, 3, 4, 6))])(lambda x: mb.relu(x=x, name="y"))
    image = ct.ImageType("x", (1, 3, 4, 6), color_layout=ct.colorlayout.BGR)
    ct.convert(program, inputs=[image], skip_model_load=True).save("theirs.mlpackage")
    Image.fromarray(PICTURE).save("p.png")
    result = mil_lower.load("theirs.mlpackage", runtime="simulator").predict(read_inputs("p.png", "theirs.mlpackage"))
    np.testing.assert_array_equal(result["y"][0], PICTURE.transpose(2, 0, 1)[::-1])


LEFT, RIGHT = np.arange(12) / 16, -np.arange(12) / 32


@pytest.mark.parametrize(
    ("shape", "want", "note"),
    [
        ([1, 2, "t"], [[LEFT, RIGHT]], "12 samples at 8,000 Hz, not resampled\n"),
        ([12, 2], np.stack([LEFT, RIGHT], 1), "not resampled\n"),
        ([1, 10], [(LEFT + RIGHT)[:10] / 2], "2 channels averaged, cut to 10 samples"),
        (["listed"], np.pad((LEFT + RIGHT) / 2, (0, 8)), "padded with silence to 20 samples"),
    ],
)
def test_audio_is_fitted_with_a_note(shape, want, note, caplog):
    soundfile.write("a.wav", np.stack([LEFT, RIGHT], 1), 8000)
    signature = taking({"t": "1..100", "listed": "10,20,40"}, x=shape)
    np.testing.assert_array_equal(read_inputs("a.wav", signature)["x"], want)
    assert note in caplog.text


@pytest.mark.parametrize(
    ("name", "signature", "message"),
    [
        ("a.wav", taking(x=[1, 80, 3000]), "not a waveform"),
        ("bad.wav", taking(x=[100]), "damaged"),
        ("bad.png", taking_image(4, 4), "not a PNG, JPEG or HEIC"),
    ],
)
def test_wrong_media_is_refused(name, signature, message, tmp_path):
    (tmp_path / name).write_text("text")
    with pytest.raises(mil_lower.InvalidError, match=f"{name}: .*{message}"):
        read_inputs(name, signature)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_audio_is_resampled_to_the_rate_that_the_package_records(rate, caplog):
    net = g.Graph()
    net.output("y", -net.input("x", "float32", (1, 4000)))
    mil_lower.convert(net, "m.mlpackage", sample_rate=16000, precision="fp32")
    soundfile.write("a.wav", np.sin(2 * np.pi * 440 * np.arange(rate) / rate), rate, "FLOAT")
    tone = np.sin(2 * np.pi * 440 * np.arange(4000) / 16000)
    np.testing.assert_allclose(read_inputs("a.wav", "m.mlpackage")["x"][0, 200:], tone[200:], atol=1e-4)
    assert ("resampled to 16,000 Hz" in caplog.text) == (rate != 16000)
    assert read_package("m.mlpackage").spec.description.metadata.userDefined["sample_rate"] == "16000"


@pytest.mark.parametrize("rate", [0, 16, -8000, 44.1, "16k", True])
def test_a_wrong_sample_rate_is_refused(rate):
    with pytest.raises(mil_lower.InvalidError, match="whole number of Hz"):
        mil_lower.convert(g.Graph(), "m.mlpackage", sample_rate=rate)
