import tracemalloc

import numpy as np

from mil_lower.samples.spool import Spool


def test_items_come_back_whole_and_take_little_memory():
    def item(number):
        large = np.arange(300_000 * (number % 2), dtype=np.float32).reshape(-1, 100) + number
        return {"large": large, "transposed": large.T, "small": np.full(200_000, number, np.int32)}

    tracemalloc.start()
    held = Spool().hold(map(item, range(20)))
    memory = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert memory < 5e6
    for number, found in reversed(list(enumerate(held))):
        np.testing.assert_equal(found, item(number))
