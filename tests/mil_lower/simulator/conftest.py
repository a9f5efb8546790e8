import gc

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """Each coremltools conversion ends with a full garbage collection, which would take most of a test's time."""
    gc.freeze()
    yield
    gc.unfreeze()
