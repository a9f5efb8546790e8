"""Modules that are written for whole clips, streamed and flushed, against PyTorch's run on the whole clip."""

import numpy as np
import pytest

import mil_lower
from tests.converters.torch_import.modules import noise, torch

pytestmark = pytest.mark.torch
nn, F = torch.nn, torch.nn.functional


class Layers(nn.ModuleList):
    def __init__(self, function, *layers):
        super().__init__(layers)
        self.function = function

    def forward(self, x):
        return self.function(x, *self)


def denoiser(x, gru, gain):
    z = torch.stft(x[0], 16, 8, window=torch.hann_window(16), return_complex=True)
    return torch.istft(z * gain(gru(z.abs().mT)[0]).sigmoid().mT, 16, 8, window=torch.hann_window(16))


def folded(x, conv):
    count = x.shape[-1]
    return F.fold(conv(x), (1, 4 * count + 6), (1, 12), stride=(1, 4), padding=(0, 1))


def cumulative_norm(x):
    return x - x.sum(1, keepdim=True).cumsum(-1) / (4 * torch.arange(1, x.shape[-1] + 1))


def emphasis(x):
    y = x.clone()
    y[..., 1:] -= 0.97 * x[..., :-1]
    return torch.cat([y[..., 0].unsqueeze(-1), y[..., 1:] - 0.5 * y[..., :-1]], -1)


def local_encoder(x, layer):
    ones = torch.ones(x.shape[-1], x.shape[-1], dtype=torch.bool)
    return layer(x.mT, ones.triu(3) | ones.tril(-10))


torch.manual_seed(0)
MODULES = {
    "denoiser": Layers(denoiser, nn.GRU(9, 6, batch_first=True), nn.Linear(6, 9)),
    "fold": Layers(folded, nn.Conv1d(4, 24, 3, padding=1, padding_mode="reflect")),
    "unfold": Layers(lambda x: F.unfold(x.mT[:, None], (3, 2), dilation=(2, 1), padding=(2, 1))),
    "pools": Layers(lambda x: F.interpolate(F.max_pool1d(x, 3, 2, 1, ceil_mode=True), scale_factor=3.0, mode="linear")),
    "cumulative-norm": Layers(cumulative_norm),
    "emphasis": Layers(emphasis),
    "projected-lstm": Layers(lambda x, lstm: lstm(x.mT)[0], nn.LSTM(4, 6, proj_size=3, batch_first=True)),
    "local-encoder": Layers(local_encoder, nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
    "both-ways": Layers(lambda x, lstm: lstm(x.mT)[0], nn.LSTM(4, 4, batch_first=True, bidirectional=True)),
}


def convert(module, folder):
    options = {"shapes": {"x": (1, 4, "t")}, "stream": {"t": 8}, "precision": "fp32"}
    return mil_lower.convert(module.eval(), folder / "m.mlpackage", inputs={"x": noise(1, 4, 64)}, **options)


@pytest.mark.parametrize(
    "name", ["denoiser", "fold", "unfold", "pools", "cumulative-norm", "emphasis", "projected-lstm", "local-encoder"]
)
def test_a_module_streams(tmp_path, monkeypatch, name):
    monkeypatch.setattr("mil_lower.samples.stream_probes._MOST_CALLS", 36)
    package, x = convert(module := MODULES[name], tmp_path).package, noise(1, 4, 101)
    np.testing.assert_allclose(mil_lower.pipeline(package)(x)["output"], module(x).detach(), atol=1e-4)
    assert name != "denoiser" or mil_lower.verify(module, package).passed


def test_an_onnx_export_with_an_inverse_stft_streams(tmp_path):
    """The exporter spells the overlap-add as a scatter, with indices that follow from the length."""
    pytest.importorskip("onnxscript")

    def gated(x, conv):
        z = torch.stft(x, 16, 8, window=torch.hann_window(16), return_complex=True)
        return torch.istft(z * conv(z.abs()).sigmoid(), 16, 8, window=torch.hann_window(16))

    module, file, x = Layers(gated, nn.Conv1d(9, 9, 3, padding=1)).eval(), tmp_path / "m.onnx", noise(1, 101)
    torch.onnx.export(module, (noise(1, 64),), file, output_names=["y"], dynamic_shapes=({1: "t"},), verbose=False)
    package = mil_lower.convert(file, tmp_path / "m.mlpackage", stream={"t": 8}, precision="fp32").package
    np.testing.assert_allclose(mil_lower.pipeline(package)(x)["y"], module(x).detach(), atol=1e-4)


def test_resizing_to_the_inputs_length_is_refused(tmp_path):
    """For an odd length, that stretches the whole clip a little."""
    with pytest.raises(mil_lower.Error, match="not by a factor"):
        convert(Layers(lambda x: F.interpolate(F.avg_pool1d(x, 2), x.shape[-1])), tmp_path)


def test_a_backward_layer_is_refused_by_name(tmp_path):
    with pytest.raises(mil_lower.Error, match=r"'0/recurrent' \(test_streams.py:\d+\) .* runs backwards in time"):
        convert(MODULES["both-ways"], tmp_path)
