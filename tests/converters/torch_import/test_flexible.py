"""Flexible dims, lengths that depend on data, control flow and state."""

import math

import numpy as np
import pytest

import mil_lower
from tests.converters.torch_import.modules import Function, assert_same, check, converted, noise, torch

pytestmark = pytest.mark.torch
nn, F = torch.nn, torch.nn.functional

FLEXIBLE = {"shapes": {"xs_0": (1, "t")}, "dims": {"t": "1..64"}}


def test_arithmetic_on_sizes(tmp_path):
    def function(x):
        length = x.shape[1]
        padded = F.pad(x, (0, -length % 8))
        return (
            padded.view(-1, 8).sum(0) / length**0.5,
            x[:, : math.floor(length * 0.7) + 1],
            x[:, : sum(divmod(length, 4))] / np.sqrt(length),
            torch.linspace(-1, 3, length),
            torch.arange(0.5, length),
            torch.arange(-1.25, length, 3),
        )

    check(function, tmp_path, (noise(1, 13),), (noise(1, 1),), (noise(1, 16),), (noise(1, 63),), **FLEXIBLE)


def test_a_write_reaches_a_view_only_where_pytorch_makes_one(tmp_path):
    def function(x):
        y = F.pad(x, (0, -x.shape[1] % 4)).repeat(2, 1)
        y.view(-1, 4)[:, 0] = 7
        y.t().reshape(-1).add_(1)  # A copy.
        y[1].view(2, -1)[1].neg_()
        return F.layer_norm(y.view(-1, 4), (4,)).roll(1, 0)

    check(function, tmp_path, (noise(1, 13),), (noise(1, 1),), (noise(1, 16),), (noise(1, 63),), **FLEXIBLE)


def test_istft_keeps_a_flexible_length(tmp_path):
    def function(x):
        window = torch.hann_window(16)
        z = torch.stft(x, 16, 4, window=window, return_complex=True)
        return torch.istft(z * z.abs(), 16, 4, window=window, length=x.shape[-1])

    check(function, tmp_path, (noise(1, 40),), (noise(1, 27),), **FLEXIBLE | {"dims": {"t": "16..64"}})


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x[0] if x.shape[1] > 20 else x, r"something else at t=21, .*t <= 20 \(test_flexible.py:\d+\)"),
        (lambda x: x[0] if x.shape[1] == 1 else x, "something else at t=1"),
        (lambda x: F.layer_norm(x, (8,)), r"'t' cannot be flexible.* at 8 \(test_flexible.py:\d+\)"),
        (lambda x: x.view(2, 4), r"'t' cannot be flexible.* at 8 \(test_flexible.py:\d+\)"),
        (lambda x: sum(x[0]), r"'t' cannot be flexible.* at 8 \(test_flexible.py:\d+\)"),
        (lambda x: torch._assert(x.shape[1] == 8, "") or -x, r"'t' cannot be flexible.* at 8 \(test_flexible.py:"),
    ],
)
def test_a_trace_that_does_not_cover_the_range_is_refused(function, message, tmp_path):
    with pytest.raises(mil_lower.UnsupportedError, match=message):
        converted(Function(function), tmp_path, noise(1, 8), **FLEXIBLE)


def test_lengths_that_depend_on_data(tmp_path):
    def function(x):
        count = (x > 1).sum().item()
        torch._check(count <= 9)
        return x[x > 0] * 2, x.nonzero(), x[:count]

    check(function, tmp_path, (noise(9),), (-noise(9).abs(),), (noise(9).relu() * 3,))


def test_branches_and_loops(tmp_path):
    def function(x):
        x = torch.cond(x.sum() > 0, lambda x: x.abs() + 1, lambda x: x * x + 2, (x,))
        return torch.while_loop(lambda i, x: x.sum() < 99, lambda i, x: (i + 1, x * 2), (torch.tensor(0), x))

    package = converted(torch.export.export(Function(function), (noise(3),)), tmp_path)
    for x in (noise(3).abs(), -noise(3).abs()):
        y, steps = x.abs() + 1 if x.sum() > 0 else x * x + 2, 0
        while y.sum() < 99:
            y, steps = y * 2, steps + 1
        assert_same(package.predict({"xs_0": x.numpy()}), (torch.tensor(steps), y))


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(4, 3))
        self.register_buffer("level", torch.ones(3))
        self.register_buffer("position", torch.tensor([4999]))

    def forward(self, x):
        self.rows.index_copy_(0, self.position % 4, x[None])
        self.level = self.level * 0.5 + x
        self.position += 1
        return self.rows.sum(0) + self.level, self.position + 0


def test_buffers_that_change_are_state(tmp_path):
    net = Stream()
    package = converted(net, tmp_path, noise(3))
    assert not net.rows.any() and net.level.tolist() == [1, 1, 1] and net.position == 4999
    for step in range(3):
        x = torch.tensor([1.0, -2, 0.5]) * (step + 1)  # fp16 holds these exactly.
        assert_same(package.predict({"x": x.numpy()}), net(x))


def test_buffers_are_compared_and_can_be_set(tmp_path):
    net, x = Stream(), noise(3)
    package = converted(net, tmp_path, x)
    state = package.make_state()
    for name, value in {"position": [70001], "level": [0.1, 1e6, -3]}.items():
        state.write_state(name, value)
    net.position, net.level = torch.tensor([70001]), torch.tensor([0.1, 1e6, -3])
    assert_same(package.predict({"x": x.numpy()}, state), net(x))
    for name, buffer in net.named_buffers():
        np.testing.assert_array_equal(state.read_state(name), buffer.numpy(), strict=True)


def test_an_input_and_an_output_as_state(tmp_path):
    net = Function(lambda x, past: {"y": past * 2, "present": past + x})
    package = converted(net, tmp_path, (torch.ones(2), torch.zeros(2)), state={"xs_1": "present"})
    assert [package.predict({"xs_0": np.ones(2)})["y"][0] for _ in range(3)] == [0, 2, 4]
