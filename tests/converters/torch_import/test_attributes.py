"""What a module keeps outside its buffers, and what its own `train` does."""

import contextvars
import copy
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import mil_lower
from mil_lower.converters.reading import read_source
from mil_lower.converters.reference import Step
from mil_lower.converters.source import Request
from tests.converters.torch_import.modules import assert_same, converted, module_of, noise, torch

pytestmark = pytest.mark.torch
nn = torch.nn


def smoothed(self, x):
    self.held = x if self.held is None else 0.5 * (x + self.held)
    return self.held + 0


def first_input(self, x):
    self.held = x if self.held is None else self.held
    return x - self.held


def window(self, x):
    self.held.append(x)
    return torch.stack(list(self.held)).mean(0)


def long_delay(self, x):
    self.held.append(x)
    return self.held[0] if len(self.held) == 50 else x + 0


def in_a_dict(self, x):
    self.held["peak"] = torch.maximum(self.held.get("peak", x), x)
    return self.held["peak"]


def warm_up(self, x):
    self.held += 1
    return x * (2 if self.held > 1000 else 1)


def in_a_helper(self, x):
    y, self.held.last = x if self.held.last is None else self.held.last, x
    return y + 0


@dataclass(slots=True)
class Slotted:
    last: object = None


def in_place(self, x):
    self.held[0] += 1
    return x * (self.held[0] > 1000)


def with_a_branch(self, x):
    return smoothed(self, torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))


@pytest.mark.parametrize(
    "forward, held",
    [
        (smoothed, None),
        (first_input, None),
        (window, []),
        (window, deque(maxlen=2)),
        (long_delay, deque(maxlen=50)),
        (in_a_dict, {}),
        (warm_up, 0),
        (in_a_helper, SimpleNamespace(last=None)),
        (in_a_helper, Slotted()),
        (in_place, [0]),
        (in_place, [torch.zeros(())]),
        (in_place, torch.zeros(3)),
        (in_place, np.zeros(1)),
        (with_a_branch, None),
    ],
)
def test_state_in_an_attribute_is_refused_and_left_as_it_was(forward, held, tmp_path):
    net, before = nn.Sequential(module_of(forward, held=held)), repr(held)
    with pytest.raises(mil_lower.UnsupportedError, match=r"state in the attribute '0\.held"):
        converted(net, tmp_path, torch.zeros(3))
    assert net[0].held is held and repr(held) == before


def test_a_counter_of_the_class(tmp_path):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            Counting.calls += 1
            return x * (2 if self.calls > 1000 else 1)

    with pytest.raises(mil_lower.UnsupportedError, match="state in the attribute 'calls'"):
        converted(Counting(), tmp_path, noise(3))
    assert Counting.calls == 0


def test_state_made_of_token_ids(tmp_path):
    with pytest.raises(mil_lower.UnsupportedError, match="state in the attribute 'held'"):
        converted(module_of(first_input, held=None), tmp_path, torch.ones(1, 1, dtype=torch.int64))


def test_a_flag_that_sets_a_buffer_once_is_state(tmp_path):
    def forward(self, x):
        if not self.ready:
            self.ready, self.shift = True, x.clone()
        return x - self.shift

    with pytest.raises(mil_lower.UnsupportedError, match="state in the attribute 'ready'"):
        converted(module_of(forward, {"shift": torch.zeros(3)}, ready=False), tmp_path, noise(3))


def test_a_layer_that_the_first_call_makes_is_refused(tmp_path):
    def forward(self, x):
        self.layer = self.layer or nn.Linear(3, 3)
        return self.layer(x)

    with pytest.raises(mil_lower.UnsupportedError, match=r"'layer'.*call the module once"):
        converted(net := module_of(forward, layer=None), tmp_path, noise(3))
    want = net(noise(3))
    assert_same(converted(net, tmp_path, noise(3)).predict({"x": noise(3).numpy()}), want)


def test_a_cache_in_an_attribute_of_a_tensor(tmp_path):
    def forward(self, x):
        self.held.squares = getattr(self.held, "squares", self.held**2)
        return x + self.held.squares

    package = converted(net := module_of(forward, held=torch.arange(3.0)), tmp_path, noise(3))
    assert not vars(net.held)
    assert_same(package.predict({"x": noise(3).numpy()}), net(noise(3)))


def test_a_cache_that_cannot_be_found_is_reported(tmp_path):
    table = contextvars.ContextVar("table")

    def forward(self, x):
        table.set(table.get(torch.arange(3.0)))
        return x + table.get()

    summary = mil_lower.convert(module_of(forward), tmp_path / "model.mlpackage", inputs=noise(3))
    assert "call the module once before converting" in str(summary)


@pytest.mark.parametrize("is_within", [False, True])
def test_a_module_that_was_made_in_inference_mode(is_within, tmp_path):
    with torch.inference_mode():
        want = (net := nn.Linear(3, 3))(noise(3))
    with torch.inference_mode(is_within):
        assert_same(converted(net, tmp_path, noise(3)).predict({"input": noise(3).numpy()}), want)
    assert net.weight.requires_grad


def table(self, x):
    if self.held is None:
        self.held = torch.arange(3.0)
    return x + self.held


def logged(self, x):
    self.calls += 1
    self.held.append(x.detach().mean())
    self.level = 0.9 * self.level + 0.1 * x.abs().max()
    return x * 2


def scratch(self, x):
    self.held.clear()
    self.held.extend([x.sin(), x.cos()])
    self.level = torch.stack(self.held)
    return self.level.sum(0)


@pytest.mark.parametrize("forward, held", [(table, None), (logged, []), (scratch, [])])
def test_caches_and_logs_convert(forward, held, tmp_path):
    net = module_of(forward, held=held, calls=0, level=0.0)
    package = converted(net, tmp_path, noise(3))
    assert not net.held and (net.calls, net.level) == (0, 0.0)
    for seed in (1, 2):
        assert_same(package.predict({"x": noise(3, seed=seed).numpy()}), net(noise(3, seed=seed)))


class Adapted(nn.Linear):
    """Adds a low-rank change to its weight for inference, in one of several ways."""

    def __init__(self, merge):
        super().__init__(40, 40)
        self.change, self.merge, self.merged = nn.Parameter(noise(40, 1) @ noise(1, 40)), merge, False

    def train(self, mode=True):
        if not mode and not self.merged:
            self.merge(self)
            self.merged = True
        self.change.requires_grad_(mode)
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (x @ self.change.T if self.training else 0)


@pytest.mark.parametrize(
    "merge",
    [
        lambda self: self.weight.data.add_(self.change),
        lambda self: self.weight.detach()[:20].add_(self.change.detach()[:20]),
        lambda self: setattr(self.weight, "data", self.weight.data + self.change.data),
        lambda self: setattr(self, "weight", nn.Parameter(self.weight + self.change)),
    ],
)
def test_the_package_is_what_eval_makes_and_the_module_stays_as_it_was(merge, tmp_path):
    net, x = nn.Sequential(Adapted(merge), nn.Dropout()), noise(2, 40)
    weight, before = net[0].weight, copy.deepcopy(net)
    package = converted(net, tmp_path, x)
    assert mil_lower.verify(net, tmp_path / "model.mlpackage").passed
    assert net[0].training and not net[0].merged and net[0].change.requires_grad
    assert net[0].weight is weight and torch.equal(weight, before[0].weight)
    assert_same(package.predict({"input": x.numpy()}), before.eval()(x))
    assert_same(converted(before, tmp_path, x).predict({"input": x.numpy()}), before(x))


def test_the_module_of_an_exported_program(tmp_path):
    layer = nn.Linear(3, 3)
    net = nn.Sequential(torch.export.export(layer, (noise(1, 3),)).module(), nn.Dropout())
    assert_same(converted(net, tmp_path, noise(1, 3)).predict({"input": noise(1, 3).numpy()}), layer(noise(1, 3)))


def test_the_module_is_as_it_was_between_the_steps_of_a_run():
    net = module_of(lambda self, x: self.total.add_(x) + 0, {"total": torch.zeros(1)})
    reference = read_source(net, Request(inputs=noise(1))).open_reference()
    steps = [Step("step", "main", {"x": np.ones(1, np.float32)}, continues=True)] * 3
    for count, results in enumerate(reference.run(steps), 1):
        assert results["output"] == count and net.training and net.total == 0 and torch.is_grad_enabled()
