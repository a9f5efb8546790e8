"""The quick rules for flexible sizes give the shapes, and share the memory, that eager PyTorch does."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.converters.torch_import.modules import torch

pytestmark = pytest.mark.torch
F = torch.nn.functional

STEPS = {
    "pad": lambda x: F.pad(x, (0, -x.shape[-1] % 3)),
    "rows of three": lambda x: F.pad(x, (0, -x.shape[-1] % 3)).view(-1, 3),
    "flatten": lambda x: x.reshape(1, -1),
    "fold": lambda x: x.reshape(-1, x.shape[0]),
    "transpose": lambda x: x.t(),
    "last row": lambda x: x[-1].reshape(1, -1),
    "every other": lambda x: x[:, ::2],
    "roll": lambda x: x.roll(1, 0),
    "norm": lambda x: F.layer_norm(x[..., None].expand(-1, -1, 2), (2,)).view(x.shape[0], -1),
}


@settings(max_examples=40)
@given(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4), st.integers(2, 9), st.integers(2, 9))
def test_chains_of_views(names, height, width):
    from mil_lower.converters.torch_import.decisions import noting_decisions
    from mil_lower.converters.torch_import.private import faking, memory_of

    def described(x):
        found = []
        for name in names:
            x, before = STEPS[name](x), x
            found.append((x, memory_of(x) == memory_of(before)))
        return [([int(size) for size in x.shape], is_view) for x, is_view in found]

    want = described(real := torch.zeros(height, width))
    with faking() as faked, noting_decisions([]):
        assert described(faked(real, [True, True])) == want
