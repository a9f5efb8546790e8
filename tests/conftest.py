import contextlib
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from mil_lower.graph.errors import UnsupportedError
from tests.old_references import NEEDS_NEWER_REFERENCES

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_configure():
    os.environ["MIL_LOWER_VERIFY_PASSES"] = "1"
    # coremltools would import PyTorch, which takes seconds and which most tests do not need.
    hidden = [name for name in ("torch", "transformers") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))
    with contextlib.ExitStack() as stack:
        for name in hidden:
            stack.callback(sys.modules.pop, name)
        import mil_lower.apple  # noqa: F401


@pytest.fixture
def shorter_runs(monkeypatch):
    """For a test of state whose fault shows at once, and need not wait for thousands of calls."""
    monkeypatch.setattr("mil_lower.samples.tensor_probes._MOST_CALLS", 64)


@pytest.fixture
def without_transformers(monkeypatch):
    """For a test of a Llama that has a reference of its own, and need not wait for PyTorch to load."""

    def refuse(purpose, *packages):
        raise UnsupportedError(f"{purpose} needs {packages[0]}")

    monkeypatch.setattr("mil_lower.converters.checkpoint.model.require_extra", refuse)


def pytest_collection_modifyitems(items):
    for item in items:
        if sys.version_info < (3, 11) and NEEDS_NEWER_REFERENCES.search(item.nodeid):
            item.add_marker(pytest.mark.skip(reason="needs a newer ONNX or ONNX Runtime than Python 3.10 has"))
