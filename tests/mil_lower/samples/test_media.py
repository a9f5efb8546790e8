import av
import numpy as np
import pillow_heif
import pytest
import soundfile
from PIL import Image

from mil_lower import InvalidError
from mil_lower.graph.types import FLOAT32, Type
from mil_lower.package.pixels import Pixels
from mil_lower.samples.audio import AUDIO_SUFFIXES, read_audio, read_recording
from mil_lower.samples.pictures import open_picture

RGB = Pixels("RGB", "HWC", 1, [0] * 3, [1] * 3)
CORNERS = np.kron(np.uint8([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [90, 90, 90]]]), np.ones((32, 48, 1), np.uint8))


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
@pytest.mark.parametrize("name", ["IMG_1.HEIC", "a.avif", "a.jpg"])
def test_a_photo_is_turned_upright_once(tmp_path, name, orientation, turns):
    pillow_heif.register_heif_opener()
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(CORNERS).save(tmp_path / name, exif=exif.tobytes(), quality=95)
    got, want = np.asarray(open_picture(tmp_path / name), int), np.rot90(CORNERS, turns)
    assert got.shape == want.shape and np.abs(got - want)[8::16, 8::16].max() < 6


def test_a_heic_of_10_bits(tmp_path):
    pillow_heif.from_bytes("RGB;16", (96, 64), (CORNERS.astype(np.uint16) * 257).tobytes()).save(tmp_path / "a.heic")
    assert np.abs(np.asarray(open_picture(tmp_path / "a.heic"), int) - CORNERS)[8::16, 8::16].max() < 6


def test_a_heic_that_is_cut_short(tmp_path):
    pillow_heif.from_pillow(Image.fromarray(CORNERS)).save(path := tmp_path / "a.heic")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InvalidError, match="cut short"):
        open_picture(path)


def image(mode, *pixels, palette=None, **info):
    made = Image.new(mode, (len(pixels), 1))
    made.putdata(pixels)
    if palette:
        made.putpalette(palette)
    made.info.update(info)
    return made


@pytest.mark.parametrize(
    ("name", "picture"),
    [
        ("a.png", image("RGBA", (0, 0, 0, 0), (0, 0, 0, 255), (0, 0, 0, 155))),
        ("a.png", image("LA", (0, 0), (0, 255), (0, 155))),
        ("a.png", image("P", 0, 1, 2, palette=[0] * 9, transparency=bytes([0, 255, 155]))),
        ("a.gif", image("P", 0, 1, 2, palette=[9] * 3 + [0] * 3 + [100] * 3, transparency=0)),
        ("a.png", image("RGB", (9, 9, 9), (0, 0, 0), (100, 100, 100), transparency=(9, 9, 9))),
        ("a.png", image("I;16", 9, 0, 25700, transparency=9)),
        ("a.tif", image("I;16", 65535, 0, 25700)),
        ("a.tif", image("CMYK", (0, 0, 0, 0), (0, 0, 0, 255), (0, 0, 0, 155))),
    ],
)
def test_paper_is_white_and_ink_is_dark_in_every_mode(tmp_path, name, picture):
    picture.save(tmp_path / name)
    for given in (picture, open_picture(tmp_path / name)):
        assert RGB.planes(given, "x").tolist() == [[[[255, 0, 100]]] * 3]


def test_floats_have_no_known_range():
    with pytest.raises(InvalidError, match="input 'x': it has 32-bit"):
        RGB.planes(image("F", 0.5), "x")


def tone(rate):
    return np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate) / 2


def encode(path, codec):
    frame = av.AudioFrame.from_ndarray(np.float32([tone(48000) * 1.5, tone(48000) / 2]), "fltp", "stereo")
    frame.sample_rate, frame.pts = 48000, 0
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate=48000, bit_rate=256000)
        file.mux([*stream.encode(frame), *stream.encode(None)])


@pytest.mark.parametrize(
    ("name", "codec", "error"),
    [
        ("memo.m4a", "aac", 0.02),
        ("lossless.m4a", "alac", 1e-3),
        ("a.caf", "alac", 1e-3),
        ("a.mp3", "mp3", 0.02),
        ("a.opus", "libopus", 0.02),
        ("a.aiff", "pcm_s16be", 1e-3),
    ],
)
def test_compressed_audio_starts_on_time(tmp_path, name, codec, error):
    encode(path := tmp_path / name, codec)
    assert path.suffix in AUDIO_SUFFIXES
    assert np.abs(read_recording(path, 16000)[:8000] - tone(16000))[500:-500].mean() < error
    stereo = read_audio(path, Type(FLOAT32, (2, 2000)), 16000)
    assert np.abs(stereo - np.outer([1.5, 0.5], tone(16000)[:2000]))[:, 500:].mean() < error


def test_bare_aac(tmp_path):
    encode(tmp_path / "a.aac", "aac")
    assert np.abs(np.fft.rfft(read_recording(tmp_path / "a.aac", 16000), 16000)).argmax() == 440


@pytest.mark.parametrize("channels", [1, 3, 10])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "DOUBLE"])
def test_wav_is_read_exactly(tmp_path, subtype, channels):
    samples = np.arange(-64, 64) / 128
    soundfile.write(tmp_path / "a.wav", np.outer(samples, np.ones(channels)), 8000, subtype)
    assert read_recording(tmp_path / "a.wav", 8000).tolist() == samples.tolist()


def test_a_picture_is_not_audio(tmp_path):
    Image.fromarray(CORNERS).save(tmp_path / "a.m4a", "AVIF")
    with pytest.raises(InvalidError, match="not WAV"):
        read_recording(tmp_path / "a.m4a", 8000)
