"""Tensors inside an argument are inputs."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest

import mil_lower
from tests.converters.torch_import.modules import assert_same, converted, module_of, noise, torch

pytestmark = pytest.mark.torch
transformers = pytest.importorskip("transformers")


@dataclass
class Plain:
    scale: object
    power: int = 2


@dataclass(frozen=True, slots=True)
class Frozen:
    scale: object
    power: int = 2


@dataclass
class Output(transformers.utils.ModelOutput):
    scale: object = None
    power: int = None


class Dotted(dict):
    __getattr__ = dict.__getitem__


class OwnAttributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Custom:
    def __init__(self, scale):
        self.scale = scale


def styled(self, x, style):
    scale, power = (style["scale"], style["power"]) if type(style) is UserDict else (style.scale, style.power)
    return x * scale**power


@pytest.mark.parametrize(
    "kind",
    [
        Plain,
        Frozen,
        Output,
        Dotted,
        OwnAttributes,
        SimpleNamespace,
        UserDict,
        namedtuple("Named", ["scale", "power"]),
        lambda **items: transformers.BatchEncoding(items),
    ],
)
def test_a_tensor_in_a_container(kind, tmp_path):
    net, scale = module_of(styled), noise(3)
    samples = [{"x": noise(3), "style": kind(scale=tensor, power=3)} for tensor in (scale, noise(3, seed=1))]
    package = converted(net, tmp_path, samples)
    got = package.predict({"x": noise(3).numpy(), "style_scale": noise(3, seed=2).numpy()})
    assert_same(got, noise(3) * noise(3, seed=2) ** 3)
    assert mil_lower.verify(net, tmp_path / "model.mlpackage", inputs=samples[1]).passed
    assert torch.equal(net(**samples[0]), noise(3) * scale**3)


def test_mixed_containers_with_a_flexible_dim(tmp_path):
    net, x = module_of(lambda self, job: job.scale[0]["a"].b - 2 * job.scale[1].scale), noise(4)
    job = Plain([UserDict(a=SimpleNamespace(b=x, name="b")), Frozen(x)])
    shapes = {"job_scale_0_a_b": ("t",), "job_scale_1_scale": ("t",)}
    package = converted(net, tmp_path, job, shapes=shapes, dims={"t": "1..8"})
    with pytest.raises(mil_lower.InvalidError, match=r"pass inputs=\{'job'"):
        mil_lower.verify(net, tmp_path / "model.mlpackage")
    a, b = noise(6), noise(6, seed=1)
    assert_same(package.predict(dict(zip(shapes, (a.numpy(), b.numpy()), strict=True))), a - 2 * b)


@pytest.mark.parametrize(
    "forward, name", [(lambda self, ids: ids * 2, "ids"), (lambda self, batch: batch.ids * 2, "batch_ids")]
)
def test_a_tokenizers_result_as_the_inputs(forward, name, tmp_path):
    batch = transformers.BatchEncoding({"ids": torch.tensor([[1, 2]])})
    for inputs in (batch, [batch, batch]):
        assert converted(module_of(forward), tmp_path, inputs).predict({name: [[3, 4]]})["output"].tolist() == [[6, 8]]


@pytest.mark.parametrize(
    "hide", [Custom, lambda x: Custom([x.numpy()]), lambda x: lambda: x, lambda x: MappingProxyType({"scale": x})]
)
def test_a_hidden_tensor_is_refused_by_name(hide, tmp_path):
    with pytest.raises(mil_lower.UnsupportedError, match=r"input 'style_scale' is a \w+ that holds a tensor"):
        converted(module_of(styled), tmp_path, {"x": noise(3), "style": Plain(hide(noise(3)))})


def test_other_objects_are_constants(tmp_path):
    net, layer = module_of(lambda self, x, style, layer, act: act(layer(x)) * style.scale), torch.nn.Linear(3, 3)
    package = converted(net, tmp_path, (noise(3), Custom(2.0), layer, torch.nn.functional.relu))
    assert_same(package.predict({"x": noise(3).numpy()}), layer(noise(3)).relu() * 2)
