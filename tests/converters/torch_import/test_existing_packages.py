"""A package that exists gets a verdict, even if its module would now be read otherwise, or refused."""

from collections import UserDict
from types import MappingProxyType

import pytest

import mil_lower
from tests.converters.torch_import.modules import converted, module_of, noise, torch

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("container", [UserDict, MappingProxyType])
def test_tensors_that_the_package_holds_as_constants(container, tmp_path):
    scale, sample = noise(4, seed=1), {"x": noise(4), "style_id": noise(1)}
    converted(module_of(lambda self, x, style_id: x * scale + style_id), tmp_path, sample)
    module = module_of(lambda self, x, style, style_id: x * style["scale"] + style_id)
    for given, agrees in ((scale, True), (-scale, False)):
        inputs = sample | {"style": container({"scale": given})}
        assert mil_lower.verify(module, tmp_path / "model.mlpackage", inputs=inputs).passed == agrees


def test_an_encoder_whose_package_leaves_no_zeros_for_padding(tmp_path):
    layer, padding = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), torch.tensor([[0, 0, 1]]).bool()
    plain, nested = (torch.nn.TransformerEncoder(layer, 1, enable_nested_tensor=flag) for flag in (False, True))
    converted(plain, tmp_path, inputs := {"src": noise(1, 3, 4), "src_key_padding_mask": padding})
    assert mil_lower.verify(nested, tmp_path / "model.mlpackage", inputs=inputs).passed
    nested.layers[0].linear2.weight.data.neg_()
    assert not mil_lower.verify(nested, tmp_path / "model.mlpackage", inputs=inputs).passed


def branching(self, x):
    return x * (3 if x.shape[0] % 16 == 7 else 2)


def remembering(self, x):
    self.before = x if self.before is None else x + self.before
    return self.before * 2


@pytest.mark.parametrize(("forward", "reason"), [(branching, "t=7"), (remembering, "'before'")])
def test_what_the_trace_misses_is_a_failure(forward, reason, tmp_path):
    converted(module_of(lambda self, x: x * 2), tmp_path, {"x": noise(4)}, shapes={"x": ("t",)}, dims={"t": "2..12"})
    result = mil_lower.verify(module_of(forward, before=None), tmp_path / "model.mlpackage")
    assert not result.passed
    assert reason in str(result)
