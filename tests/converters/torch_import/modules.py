"""Converting a function of tensors, and comparing with eager PyTorch."""

import numpy as np
import pytest

import mil_lower

torch = pytest.importorskip("torch")


class Function(torch.nn.Module):
    """Its inputs are named xs_0, xs_1 and so on."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *xs):
        return self.function(*xs)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def converted(model, folder, inputs=None, **options):
    path = folder / "model.mlpackage"
    summary = mil_lower.convert(model, path, inputs=inputs, **{"precision": "fp32", "force": True} | options)
    assert summary.verification is None or summary.verification.passed, str(summary.verification)
    return mil_lower.load(path, runtime="simulator")


def assert_same(got, want, tolerance=1e-4):
    """`got` is a package's outputs, and `want` what the module returned."""
    leaves = torch.utils._pytree.tree_leaves(want)
    for ours, theirs in zip(got.values(), [leaf.numpy(force=True) for leaf in leaves], strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def check(function, folder, traced, *tried, **options):
    """Trace on one tuple of tensors, and compare on it and on the others."""
    package = converted(Function(function), folder, traced, **options)
    for tensors in (traced, *tried):
        got = package.predict({f"xs_{index}": tensor.numpy() for index, tensor in enumerate(tensors)})
        assert_same(got, function(*(tensor.clone() for tensor in tensors)))


def module_of(forward, buffers=None, **attributes):
    module = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, buffer in (buffers or {}).items():
        module.register_buffer(name, buffer)
    for name, attribute in attributes.items():
        setattr(module, name, attribute)
    return module


def check_module(net, folder, traced, *tried, **options):
    """As `check`. Each sample is a mapping, or the tensor `x`."""
    samples = [sample if isinstance(sample, dict) else {"x": sample} for sample in (traced, *tried)]
    package = converted(net, folder, samples[0], **options)
    for sample in samples:
        assert_same(package.predict({name: tensor.numpy() for name, tensor in sample.items()}), net.eval()(**sample))
