"""TorchScript modules, functions and files."""

import subprocess
import sys
from typing import NamedTuple

import pytest

import mil_lower
from tests.converters.torch_import.modules import assert_same, check_module, converted, module_of, noise, torch

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]
nn, F, Tensor = torch.nn, torch.nn.functional, torch.Tensor

LENGTH = {"shapes": {"x": (1, 2, "t")}, "dims": {"t": "4..40"}}


class Result(NamedTuple):
    scores: Tensor
    steps: Tensor


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(2, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(True), nn.Dropout())
        self.lstm, self.attention = nn.LSTM(4, 4, batch_first=True), nn.MultiheadAttention(4, 2, batch_first=True)
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.heads, self.gain = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]), 2.0

    def forward(self, x: Tensor, shift: Tensor | None = None) -> Result:
        y = self.lstm(self.body(x).transpose(1, 2))[0]
        y = self.attention(y, y, y)[0]
        y = self.layer(y, src_key_padding_mask=(torch.arange(y.size(1)) == 2)[None])
        for head in self.heads:
            y = head(y) * self.gain + (0.0 if shift is None else 1.0)
        half = y.size(1) // 2
        return Result(y[:, : half * 2].reshape(y.size(0), half, -1).float(), torch.arange(y.size(1)) / half)


def script(net):
    return torch.jit.script(net)


def trace(net):
    return torch.jit.trace(net.eval(), noise(1, 2, 8), check_trace=False)


@pytest.mark.parametrize("make", [script, trace, lambda net: torch.jit.freeze(script(net.eval()))])
@pytest.mark.parametrize("is_saved", [False, True])
def test_modules_and_files_keep_flexible_sizes(make, is_saved, tmp_path):
    model = made = make(net := Net())
    was_training = [getattr(part, "training", None) for part in made.modules()]
    if is_saved:
        made.save(model := tmp_path / "net.pt")
    package = converted(model, tmp_path, noise(1, 2, 8), **LENGTH)
    assert [getattr(part, "training", None) for part in made.modules()] == was_training
    assert_same(package.predict({"x": noise(1, 2, 13).numpy()}), net.eval()(noise(1, 2, 13)))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        assert bool((x.abs() < 1e9).all()), "too large"
        self.total = self.total + x
        parts: list[Tensor] = []
        for index in range(x.size(0)):
            parts.append(self.total[index] * index if index else self.total[index])
        return {"y": torch.stack(parts)}


def test_state_loops_and_checks(tmp_path, shorter_runs):
    package = converted(net := script(Counting()), tmp_path, noise(2))
    assert [package.predict({"x": [1.0, 3]})["y"].tolist() for _ in range(2)] == [[1, 3], [2, 6]]
    assert not net.total.any()


def gated(x: Tensor, channels: int = 1) -> Tensor:
    if x.size(2) % 2 == 1:
        x = F.pad(x, [0, 1])
    return x[:, :channels].tanh() * x[:, channels:].sigmoid()


def test_scripted_parts_of_an_ordinary_module(tmp_path):
    function, part = torch.jit.script(gated), script(nn.Sequential(nn.Conv1d(2, 2, 1), nn.Dropout()))
    net = module_of(lambda self, x: function(self.part(x)), part=part)
    check_module(net, tmp_path, noise(1, 2, 8), noise(1, 2, 13), **LENGTH)
    assert net.part is part


class Pair:
    def __init__(self, x: Tensor):
        self.x = x

    def product(self) -> Tensor:
        return self.x[..., :1] * self.x[..., 1:]


class Translating(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.lstm, self.transformer = nn.Linear(2, 2), nn.LSTM(2, 2), nn.Transformer(2, 1, 1, 1, 4)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        later = torch.jit.fork(self.layer, x)
        with torch.no_grad():
            mask = torch.full((x.size(0), x.size(0)), -1e9).triu(1)
        y = self.transformer(x, torch.jit.wait(later) * Pair(x).product(), tgt_mask=mask)[[-1]]
        return y + nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0])[0]


@pytest.mark.parametrize("is_traced", [False, True])
def test_classes_forks_masks_and_packed_sequences(is_traced, tmp_path):
    net, inputs = Translating().eval(), [{"x": noise(4, 2, 2), "lengths": torch.tensor(n)} for n in ([2, 4], [3, 1])]
    made = torch.jit.trace(net, tuple(inputs[0].values()), check_trace=False) if is_traced else script(net)
    check_module(made, tmp_path, *inputs)
    assert "graph evaluator" not in str(mil_lower.verify(made, tmp_path / "model.mlpackage", inputs=inputs[0]))


def doubled(module, given: tuple[Tensor], y: Tensor) -> Tensor:
    return y * module.bias + given[0]


def test_the_hooks_of_a_scripted_module(tmp_path):
    (net := nn.Linear(3, 3)).register_forward_hook(doubled)
    script(net).save(path := tmp_path / "net.pt")
    assert_same(converted(path, tmp_path, noise(3)).predict({"input": noise(3).numpy()}), net(noise(3)))


def test_a_function_as_the_model(tmp_path):
    x = noise(1, 2, 5)
    assert_same(converted(torch.jit.script(gated), tmp_path, x).predict({"x": x.numpy()}), gated(x))


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gain, x):
        return x * (gain * x).sigmoid()


def test_a_traced_autograd_function(tmp_path):
    check_module(
        trace(module_of(lambda self, x: Swish.apply(2, x))), tmp_path, noise(1, 2, 8), noise(1, 2, 5), **LENGTH
    )


def test_a_module_without_forward(tmp_path):
    net = type("Net", (nn.Module,), {"encode": lambda self, x: x + 1})()
    with pytest.raises(mil_lower.InvalidError, match="no forward, only encode"):
        converted(torch.jit.trace_module(net, {"encode": noise(3)}), tmp_path, noise(3))


class Branching(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x
        return -x


def test_a_refusal_has_the_line_of_the_original(tmp_path):
    script(Branching()).save(tmp_path / "net.pt")
    with pytest.raises(mil_lower.UnsupportedError, match=r"test_scripts.py:\d+: if x.sum\(\) > 0"):
        converted(tmp_path / "net.pt", tmp_path, noise(3))


class Restoring(nn.Module):
    def forward(self, x):
        return x + 1

    @torch.jit.export
    def __getstate__(self) -> bool:
        return self.training

    @torch.jit.export
    def __setstate__(self, state: bool) -> None:
        self.training = state


def test_files_that_are_not_loaded(tmp_path):
    script(Restoring()).save(path := tmp_path / "net.pt")
    with pytest.raises(mil_lower.UnsupportedError, match=r"__setstate__.*If you trust the file"):
        converted(path, tmp_path, noise(3))
    converted(torch.jit.load(path), tmp_path, noise(3))
    for write in (lambda: torch.save(nn.Linear(2, 2).state_dict(), path), lambda: path.write_text("text")):
        write()
        with pytest.raises(mil_lower.InvalidError, match="a PyTorch file: load the model"):
            converted(path, tmp_path, noise(3))


def test_the_command_needs_only_a_shape(tmp_path):
    trace(nn.Conv1d(2, 2, 1)).save(path := tmp_path / "net.pt")
    command = [sys.executable, "-m", "mil_lower", "convert", path, "--shape", "input=1,2,t", "--dim", "t=2..9"]
    subprocess.run([*command, "-o", tmp_path / "net.mlpackage"], check=True, capture_output=True)
    assert mil_lower.verify(path, tmp_path / "net.mlpackage").passed


def test_a_scripted_branch_behind_another(tmp_path):
    class Net(torch.nn.Module):
        def forward(self, x):
            if x.shape[0] > 8 and x.shape[0] % 16 == 13:
                return -x
            return x + 0

    flexible = {"shapes": {"x": ("t",)}, "dims": {"t": "2..24"}}
    check_module(torch.jit.script(Net()), tmp_path, noise(4), noise(9), noise(13), noise(24), **flexible)
