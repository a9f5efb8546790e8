"""The Neural Engine's activations (rule N7), against what was measured on an M6.

The figures are from notes/numerics.md, and from f3_lut_m6.txt and lut_ulp_m6.txt in data/06_numerics/, of the study
that m4_dot_products.tsv credits.
"""

import numpy as np
import pytest
from scipy import special

from mil_lower.apple import mb
from mil_lower.simulator import Simulator
from tests.mil_lower.simulator.programs import f16, save, spec

HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
X = HALVES[np.abs(HALVES) <= 12]


def run(op, x, folder, units="CPU_AND_NE", **settings):
    package = save(folder / "m.mlpackage", lambda x: getattr(mb, op)(x=x, **settings, name="y"), [spec(x)])
    return Simulator(package, compute_units=units).predict({"x": x})["y"].astype(float)


@pytest.mark.parametrize(
    ("op", "settings", "exact", "error", "ulps"),
    [
        ("sigmoid", {}, special.expit, 3.355e-3, 810.8),
        ("tanh", {}, np.tanh, 1.613e-3, 11.0),
        ("erf", {}, special.erf, 8.642e-4, 3.0),
        ("silu", {}, lambda x: x * special.expit(x), 1.491e-2, 28560),
        ("gelu", {}, lambda x: x * special.ndtr(x), 6.159e-3, 12632),
        ("gelu", {"mode": "TANH_APPROXIMATION"}, lambda x: x * special.ndtr(x), 6.159e-3, 12632),
    ],
)
def test_the_largest_errors_are_those_measured(op, settings, exact, error, ulps, tmp_path):
    want = exact(X.astype(float))
    errors = np.abs(run(op, X, tmp_path, **settings) - want)
    assert errors.max() == pytest.approx(error, rel=0.025)
    assert (errors / np.spacing(np.abs(want).astype(np.float16))).max() == pytest.approx(ulps, rel=0.025)


@pytest.mark.parametrize(
    ("op", "x", "want"),
    [
        ("silu", [0.5, -2.289e-5], [0.296, -0.00171]),
        ("gelu", [0.25, -1.526e-5], [0.1436, -0.000761]),
        ("tanh", [-0.0002403], [-0.000239]),
    ],
)
def test_single_results_are_those_measured(op, x, want, tmp_path):
    assert run(op, f16(*x), tmp_path) == pytest.approx(want, rel=0.006)


@pytest.mark.parametrize(
    ("op", "want"), [("silu", [0, 0, 300, np.inf]), ("gelu", [0, 0, 300, np.inf]), ("sigmoid", [0, 0, 1, 1])]
)
def test_far_from_its_table_an_activation_is_at_its_limit(op, want, tmp_path):
    assert run(op, f16(-np.inf, -300, 300, np.inf), tmp_path).tolist() == want


@pytest.mark.parametrize(
    ("units", "dtype", "size"),
    [(None, np.float16, 1), ("CPU_ONLY", np.float16, 1), ("ALL", np.float32, 1), ("ALL", np.float16, 70000)],
)
def test_only_what_the_neural_engine_can_run_is_a_table(units, dtype, size, tmp_path):
    assert not run("silu", np.zeros(size, dtype), tmp_path, units).any()
