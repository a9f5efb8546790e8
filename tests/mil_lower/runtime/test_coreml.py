import gc
import platform
import tempfile
import weakref

import numpy as np
import pytest

from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.package.reading import read_package
from mil_lower.runtime.coreml import CoreMLRuntime
from mil_lower.runtime.model import Model
from tests.mil_lower.device import packages, stand_in
from tests.mil_lower.device.packages import f16, filled


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {make: make(tmp_path_factory.mktemp("package")) for make in (packages.doubler, packages.tally)}


@pytest.fixture
def doubler(saved):
    return read_package(saved[packages.doubler])


@pytest.fixture
def tally(saved):
    return read_package(saved[packages.tally])


@pytest.fixture
def mac(monkeypatch):
    return stand_in.install(monkeypatch)


def test_refuses_off_macos(doubler, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    with pytest.raises(UnsupportedError, match="only on macOS"):
        CoreMLRuntime(doubler)


@pytest.mark.parametrize("x", [f16(1, 2, 3), np.array([1, 2, 3]), np.float32([3, 2, 1])[::-1], [1.0, 2.0, 3.0]])
def test_returns_the_declared_dtype_and_leaves_the_inputs_alone(x, doubler, mac):
    runtime, inputs = CoreMLRuntime(doubler), {"x": x}
    np.testing.assert_array_equal(runtime.predict(inputs, runtime.make_state())["y"], f16(2, 4, 6), strict=True)
    assert inputs["x"] is x


@pytest.mark.parametrize(("inputs", "message"), [({"z": f16(1, 2, 3)}, "no input 'z'"), ({"x": f16(1)}, r"\(3,\)")])
def test_bad_inputs_do_not_reach_core_ml(inputs, message, doubler, monkeypatch):
    stand_in.install(monkeypatch, "predict:raise")
    with pytest.raises(InvalidError, match=message):
        CoreMLRuntime(doubler).predict(inputs)


def test_functions_share_a_state(tally, mac):
    add, scale = CoreMLRuntime(tally), CoreMLRuntime(tally, "scale")
    state = add.make_state()
    state.write_state("total", f16(1))
    assert add.predict({"x": f16(2)}, state)["y"] == 3
    assert scale.predict({"x": f16(5)}, state)["y"] == 15
    np.testing.assert_array_equal(state.read_state("total"), f16(15), strict=True)
    assert add.predict({"x": f16(2)}, add.make_state())["y"] == 2


def test_a_function_without_state_makes_that_of_the_others(tally, mac):
    double = CoreMLRuntime(tally, "double")
    state = double.make_state()
    assert CoreMLRuntime(tally, "add").predict({"x": f16(2)}, state)["y"] == 2
    np.testing.assert_array_equal(double.predict({"x": f16(1, 2, 3)}, state)["y"], f16(2, 4, 6))


def test_misuse_of_functions_and_state(tally, mac):
    with pytest.raises(InvalidError, match="no function 'main'"):
        CoreMLRuntime(tally, "main")
    runtime = CoreMLRuntime(tally)
    with pytest.raises(InvalidError, match="make_state"):
        runtime.predict({"x": f16(2)})
    with pytest.raises(InvalidError, match="holds: total"):
        runtime.make_state().read_state("sum")
    with pytest.raises(InvalidError, match=r"has shape \(1,\)"):
        runtime.make_state().write_state("total", f16(1, 2))


def test_image_in_and_label_out(tmp_path, mac):
    got = CoreMLRuntime(read_package(packages.colour_classifier(tmp_path))).predict({"x": filled(0, 255, 51)})
    assert got["classLabel"] == "green"
    assert got["classLabel_probs"] == pytest.approx({"red": 0, "green": 1, "blue": 0.2}, abs=1e-3)


def test_image_out(tmp_path, mac):
    got = CoreMLRuntime(read_package(packages.negative(tmp_path))).predict({"x": filled(0, 255, 51)})
    np.testing.assert_array_equal(got["y"], filled(255, 0, 204))


@pytest.mark.parametrize("place", ["compile", "load"])
def test_a_failed_load_raises_at_once(place, doubler, monkeypatch):
    stand_in.install(monkeypatch, f"{place}:raise")
    with pytest.raises(UnsupportedError, match=f"cannot load .*planted fault in {place}"):
        CoreMLRuntime(doubler, compute_units="ALL")


def test_a_failed_prediction_gives_core_mls_reason(doubler, monkeypatch):
    stand_in.install(monkeypatch, "predict:raise")
    with pytest.raises(UnsupportedError, match="planted fault in predict"):
        CoreMLRuntime(doubler).predict({"x": f16(1, 2, 3)})


def test_a_package_is_compiled_once_and_two_functions_at_most_stay_loaded(tally, mac):
    model = Model(tally, "coreml")
    for total in (2, 4):
        assert model.predict({"x": f16(2)}, function="add")["y"] == total
        np.testing.assert_array_equal(model.predict({"x": f16(1, 2, 3)}, function="double")["y"], f16(2, 4, 6))
        assert model.predict({"x": f16(1)}, function="scale")["y"] == total
    assert (len(mac.compiled), mac.most_loaded) == (1, 2)


def test_core_ml_is_never_the_last_owner_of_an_input(doubler, mac):
    runtime = CoreMLRuntime(doubler)
    runtime.predict({"x": f16(1, 2, 3)})
    held = mac.held
    first = weakref.ref(held[0])
    for _ in range(3):
        runtime.predict({"x": f16(1, 2, 3)})
    held.clear()
    assert first() is not None
    runtime.predict({"x": f16(1, 2, 3)})
    assert first() is None


def test_the_compiled_model_goes_with_the_package(saved, mac, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    runtime = CoreMLRuntime(read_package(saved[packages.doubler]))
    assert len(list(tmp_path.iterdir())) == 1
    del runtime
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "given", "used"), [("tally", None, "CPU_AND_GPU"), ("tally", "ALL", "ALL")])
def test_compute_units_reach_core_ml(name, given, used, request, monkeypatch):
    package = request.getfixturevalue(name)
    stand_in.install(monkeypatch, f"load:raise:{used}")
    with pytest.raises(UnsupportedError, match=f"for {used}: planted fault in load"):
        Model(package, "coreml", given)
    assert Model(package, "coreml", "CPU_ONLY").compute_units == "CPU_ONLY"
