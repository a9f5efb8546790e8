import pytest

import mil_lower
from tests import fuzzing
from tests.support import f32, parse


def test_a_damaged_model_converts_or_is_refused(tmp_path):
    outcomes, crashes = fuzzing.sweep(fuzzing.convert_damaged_model, list(fuzzing.valid_models()), range(300), tmp_path)
    assert not crashes, "\n".join(crashes)
    assert outcomes["accepted"] > 10 and outcomes["refused"] > 100


def test_a_damaged_package_runs_or_is_refused(tmp_path):
    packages = list(fuzzing.valid_packages(tmp_path))
    outcomes, crashes = fuzzing.sweep(fuzzing.use_damaged_package, packages, range(150), tmp_path)
    assert not crashes, "\n".join(crashes)
    assert outcomes["accepted"] > 10 and outcomes["refused"] > 50


def with_unknown_element_type():
    model = parse("(float[2] x) => (float[2] y) {k = Constant<value = float k {1}>()\ny = Add(x, k)}")
    model.graph.node[0].attribute[0].t.data_type = -1
    return model


def with_untyped_attribute():
    model = parse("(float[2] x) => (float[2] y) {y = Softmax<axis = 0>(x)}")
    model.graph.node[0].attribute[0].ClearField("type")
    return model


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (with_unknown_element_type(), "tensor 'k' is not valid"),
        (with_untyped_attribute(), "attribute 'axis' has no type"),
        (parse("(float[1] x) => (float y) {g = Gather(k, i)\ny = Add(g, x)}", k=f32(), i=[0]), "Gather 'g'"),
    ],
)
def test_what_longer_sweeps_found(model, cause, tmp_path):
    with pytest.raises(mil_lower.Error, match=cause):
        mil_lower.convert(model, tmp_path / "m.mlpackage")
