"""Buffers with second names, `.data`, and writes at places that are numbers in tensors."""

from typing import Any, NamedTuple

import pytest

from tests.converters.torch_import.modules import assert_same, check, check_module, converted, module_of, noise, torch

pytestmark = pytest.mark.torch
nn = torch.nn


class Cache(NamedTuple):
    keys: Any
    values: Any


def in_a_list():
    def forward(self, x):
        self.total = self.total.detach()
        self.other[0].add_(x)
        return self.total * 2

    net = module_of(forward, {"total": torch.zeros(2)})
    net.other = [net.total]
    return net


def views_in_a_tuple():
    def forward(self, x):
        self.cache.keys[:] = self.cache.values * 0.5 + x
        self.cache.values.sub_(x * self.turned[0].tanh())
        return self.both.prod(0), self.cache.keys

    net = module_of(forward, {"both": torch.ones(2, 2)})
    net.cache, net.turned = Cache(*net.both), net.both.T
    return net


def in_two_parts():
    def forward(self, x):
        self.total += x
        return self.part.total * 2

    total = torch.zeros(2)
    return module_of(forward, {"total": total}, part=module_of(None, {"total": total}))


def a_part_with_two_paths():
    part = module_of(lambda self, x: self.total.add_(x) * 1, {"total": torch.zeros(2)})
    return module_of(lambda self, x: self.first(x) + self.all[0](x * 3), first=part, all=nn.ModuleList([part]))


def assigned_apart():
    def forward(self, x):
        self.h = self.h * 0.5 + x
        self.c = self.c + self.h
        return self.h * self.c + self.start

    return module_of(forward, dict.fromkeys(["h", "c", "start"], torch.ones(2)))


def assigned_data():
    def forward(self, x):
        old = self.level.data
        self.level.data = 0.5 * self.level.data + x.data
        return x.data.new(2).fill_(1) * self.level - old

    return module_of(forward, {"level": torch.zeros(2)})


def ring():
    def forward(self, x):
        place = int(self.place)
        self.rows[place : place + 1] = x
        self.rows[self.place, 0] = 7
        self.place.copy_((self.place + 1) % 2)
        return self.rows * 1

    return module_of(forward, {"rows": torch.zeros(2, 2), "place": torch.tensor(0)})


@pytest.mark.parametrize(
    "make", [in_a_list, views_in_a_tuple, in_two_parts, a_part_with_two_paths, assigned_apart, assigned_data, ring]
)
def test_calls_in_a_row(make, tmp_path, shorter_runs):
    """The module that was converted gives the expected results, so it must also be as it was."""
    package = converted(net := make(), tmp_path, noise(2))
    assert list(net.state_dict()) == list(make().state_dict())
    for seed in range(3):
        assert_same(package.predict({"x": noise(2, seed=seed).numpy()}), net(noise(2, seed=seed)))


def test_data_that_is_assigned_leaves_views_as_they_were(tmp_path):
    def function(x):
        y = x * 2
        row = y[0]
        y.data = y.data[:, :2].sign()
        return y, row, y + 1

    check(function, tmp_path, (noise(2, 4),))


def test_writes_at_places_in_tensors(tmp_path):
    def function(x, start, stop):
        a, b, c, d = (x.clone() for _ in range(4))
        a[:, start : start + 2] = x[None, :, :2] * 2
        b[..., start:stop, 1] = x[:, :1, 0]
        c[0, stop:] = 0
        d[None, 1, start, ..., :stop] = 3
        return a, b, c, d

    check(function, tmp_path, *((noise(2, 6, 3), *torch.tensor(places)) for places in [(0, 2), (3, 9), (-5, -2)]))


def test_an_embedding_of_limited_norm(tmp_path):
    net = module_of(lambda self, x: self.table(x), table=nn.Embedding.from_pretrained(noise(5, 3), max_norm=1.5))
    converted(net, tmp_path, torch.tensor([1, 2]))
    assert net.table.weight.equal(noise(5, 3))
    check_module(net, tmp_path, torch.tensor([1, 2]), torch.tensor([0, 4]))
