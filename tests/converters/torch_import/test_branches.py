"""A branch on a flexible size is right over the whole range, or is refused with a range that would do."""

import re

import pytest

import mil_lower
from tests.converters.torch_import.modules import (
    Function,
    assert_same,
    check,
    check_module,
    converted,
    module_of,
    noise,
    torch,
)

pytestmark = pytest.mark.torch
nn, F = torch.nn, torch.nn.functional

LENGTH = {"shapes": {"xs_0": (1, "t")}, "dims": {"t": "1..64"}}
PICTURE = {"shapes": {"xs_0": ("h", "w")}, "dims": {"h": "1..400", "w": "1..400"}}
PAIR = {"shapes": {"xs_0": ("a",), "xs_1": ("b",)}, "dims": {"a": "2..32", "b": "2..32"}}


def refusal(model, folder, inputs=None, **options):
    """The message, once it is seen that the flags in it do."""
    with pytest.raises(mil_lower.UnsupportedError) as caught:
        converted(model, folder, inputs, **options)
    advised = dict(re.findall(r"--dim (\w+)=([\d.,]*\d)", str(caught.value)))
    assert advised, caught.value
    converted(model, folder, inputs, **options | {"dims": options["dims"] | advised})
    return str(caught.value)


def check_range(function, folder, sample, sizes, fill=lambda *shape: noise(*shape, seed=1) * 999, **options):
    """Compares at each of the sizes, which are those of the last axes. Returns the package's ops."""
    path = folder / "model.mlpackage"
    summary = mil_lower.convert(Function(function), path, inputs=sample, precision="fp32", force=True, **options)
    package = mil_lower.load(path, runtime="simulator")
    for size in sizes:
        x = fill(*((1, size) if isinstance(size, int) else size)).to(sample.dtype)
        assert_same(package.predict({"xs_0": x.numpy()}), function(x), 1e-3)
    return summary.op_types


def when_long(other):
    return lambda x: other(x) if x.shape[1] > 32 else x + 0


def checked(x):
    assert x.isfinite().all()
    return x


def dithered(x):
    x = x + torch.randn_like(x)
    return x * 1.1 if x.shape[1] > 32 else x


@pytest.mark.parametrize(
    "function, sample",
    [
        (when_long(lambda x: x - x.mean()), torch.zeros(1, 8)),
        (when_long(lambda x: x.flip(1)), torch.ones(1, 8)),
        (when_long(torch.relu), noise(1, 8).abs()),
        (when_long(lambda x: x.clamp(max=500)), noise(1, 8)),
        (when_long(lambda x: x.clamp(max=999)), torch.zeros(1, 8, dtype=torch.int64)),
        (when_long(lambda x: x.view(-1, 5).flip(1).view(1, -1)), noise(1, 8)),  # It fails at both ends.
        (when_long(lambda x: -x if x.shape[1] == 50 else x), noise(1, 8)),
        (when_long(lambda x: -x if checked(x).shape[1] == 50 else x + 0), noise(1, 8)),
        (when_long(lambda x: -x if int(x.shape[1] / 2) == 30 else x + 0), noise(1, 8)),
    ],
)
def test_a_difference_that_the_sample_does_not_show(function, sample, tmp_path):
    check_range(function, tmp_path, sample, [1, 8, 32, 35, 50, 60], **LENGTH)


@pytest.mark.parametrize("function", [dithered, when_long(lambda x: x + 0.1 * torch.randn_like(x))])
def test_a_difference_beside_noise(function, tmp_path):
    summary = mil_lower.convert(Function(function), tmp_path / "model.mlpackage", inputs=noise(1, 8), **LENGTH)
    assert summary.op_types["cond"] == 1 and re.search(r"branches on t <= 32 \(test_branches.py:\d+\)", str(summary))


@pytest.mark.parametrize(
    "other, reason",
    [
        (lambda x: x if x.sum() > 1e9 else -x, "data-dependent"),
        (lambda x: x[0], "one gives"),
        (lambda x: (x, -x), "different outputs"),
        (lambda x: x.digamma(), "digamma is not supported"),
    ],
)
def test_sides_that_cannot_be_joined(other, reason, tmp_path):
    message = refusal(Function(when_long(other)), tmp_path, noise(1, 8), **LENGTH)
    assert re.search(rf"assumes t <= 32 \(test_branches.py:\d+\). Pass --dim t=1..32\n.*{reason}", message)


def whole_patches(x):
    if x.shape[0] % 4:
        x = F.pad(x, (0, 0, 0, 4 - x.shape[0] % 4))
    if x.shape[1] % 4 != 0:
        x = F.pad(x, (0, 4 - x.shape[1] % 4))
    return F.avg_pool2d(x[None], 4).flatten(1).softmax(1)


def u_net(x, depth=3):
    if not depth:
        return x
    y = u_net(F.avg_pool2d(x[None], 2)[0], depth - 1).repeat_interleave(2, 0).repeat_interleave(2, 1)
    if y.shape != x.shape:
        y = F.pad(y, (0, x.shape[1] - y.shape[1], 0, x.shape[0] - y.shape[0]))
    return x + y


@pytest.mark.parametrize("function, has_branch", [(whole_patches, True), (u_net, False)])
@pytest.mark.parametrize("sample", [(16, 16), (20, 17)])
def test_padding_only_if_it_is_needed(function, has_branch, sample, tmp_path):
    sizes = [(h, w) for h in (16, 18, 23, 28) for w in (16, 21, 26)]
    ops = check_range(function, tmp_path, noise(*sample), sizes, **PICTURE | {"dims": {"h": "16..40", "w": "16..40"}})
    assert ("cond" in ops) == has_branch


@pytest.mark.parametrize(
    "test, sizes, advice",
    [
        (lambda t: t < 4 or t > 40, "1..64", "t=4..40"),
        (lambda t: t == 1, "1..64", "t=2..64"),
        (lambda t: t in (20, 30), "1..64", "t=1..19"),
        (lambda t: t % 4 != 0, "4..64", "t=8,12,16,20,24,28"),
        (lambda t: t % 7 == 0 and t % 5 == 0, "1..64", "t=8..13"),
        (lambda t: t == 77_777, "2..100000", "t=2..77776"),
        (lambda t: int(t // 16), "1..64", "t=1..15"),
        (lambda t: t**0.5 > 5, "1..64", "t=1..25"),
        (lambda t: t == 16, [8, 16, 32], "t=8,32"),
    ],
)
def test_conditions_on_one_dim(test, sizes, advice, tmp_path):
    options = LENGTH | {"dims": {"t": sizes}}
    tried = sizes if isinstance(sizes, list) else [*range(int(sizes[0]), 65), *[77_777] * ("100000" in sizes)]
    check_range(lambda x: -x if test(x.shape[1]) else x + 0, tmp_path, torch.zeros(1, 8), tried, **options)
    net = Function(lambda x: x[0] if test(x.shape[1]) else x + 0)  # These cannot be joined.
    message = refusal(net, tmp_path, torch.zeros(1, 8), **options)
    assert "test_branches.py:" in message and f"Pass --dim {advice}\n" in message


@pytest.mark.parametrize(
    "test",
    [
        lambda h, w: h > 64 and w > 64,
        lambda h, w: h > 64 or w > 64,
        lambda h, w: h == 201 and w == 173,
        lambda h, w: h == 1 and w == 99,
        lambda h, w: h == 1 and w == 1,
        lambda h, w: h * w == 211 * 199,
        lambda h, w: h > w and w > 300,
        lambda h, w: min(h, w) > 64,
    ],
)
def test_conditions_on_two_dims(test, tmp_path):
    sizes = [(h, w) for h in (1, 64, 65, 199, 201, 211, 400) for w in (1, 64, 99, 173, 199, 211, 301)]
    check_range(lambda x: -x if test(*x.shape) else x + 0, tmp_path, torch.zeros(8, 9), sizes, **PICTURE)


@pytest.mark.parametrize("lengths", [(4, 4), (4, 6)])
def test_a_condition_on_two_inputs(lengths, tmp_path):
    inputs = [(noise(a), noise(b, seed=1)) for a, b in (lengths, (9, 9), (9, 2), (3, 30))]
    check(lambda a, b: a + b if a.shape == b.shape else a + b.mean(), tmp_path, *inputs, **PAIR)


def test_a_condition_inside_an_op_is_given_the_line_that_calls_it(tmp_path):
    net = Function(lambda x: torch.cat([part - part.mean() for part in x.split(16, 1)], 1))
    message = refusal(net, tmp_path, torch.zeros(1, 8), **LENGTH)
    assert re.search(r"at t=17, .* \(test_branches.py:\d+\). Pass --dim t=1..16$", message)


def test_a_mask_that_only_long_inputs_ignore(tmp_path):
    net = module_of(lambda self, x, mask: x + 0 if x.shape[0] > 16 else x * mask)
    options = {"shapes": {"x": ("t",), "mask": ("t",)}, "dims": {"t": "2..32"}}
    inputs = [{"x": noise(n), "mask": torch.arange(n) % 2 if n > 4 else torch.ones(n).long()} for n in (4, 9, 20)]
    check_module(net, tmp_path, *inputs, **options)


def reads_state_at_one(self, x):
    y = x + 0 if x.shape[1] > 1 else x + self.last
    self.last.copy_(x[:, -1:])
    return y


def writes_other_state(self, x):
    self.last.copy_(x[:, :1] if x.shape[1] > 32 else x[:, -1:])
    return x + 0


def writes_state_only_if_long(self, x):
    y = x + self.last
    if x.shape[1] > 32:
        self.last += 1
    return y


def remembers_only_if_long(self, x):
    if x.shape[1] > 32:
        x, self.kept = x + self.kept, x.mean()
    return x + 0


def differs_after_many_calls(self, x):
    self.last += 1
    return x * (self.last < 20) if x.shape[1] > 32 else x + 0


@pytest.mark.parametrize(
    "forward",
    [
        reads_state_at_one,
        writes_other_state,
        writes_state_only_if_long,
        differs_after_many_calls,
    ],
)
def test_a_difference_in_the_state(forward, tmp_path):
    net = module_of(forward, {"last": torch.zeros(1, 1)})
    package = converted(net, tmp_path, torch.ones(1, 8), shapes={"x": (1, "t")}, dims={"t": "1..64"})
    assert not net.last.any()
    for seed, length in enumerate([8, 1, 40, 1, 5, 33] * 4):
        assert_same(package.predict({"x": noise(1, length, seed=seed).numpy()}), net(noise(1, length, seed=seed)), 1e-3)


def test_state_in_an_attribute_on_one_side(tmp_path):
    net = module_of(remembers_only_if_long, kept=0)
    message = refusal(net, tmp_path, torch.ones(1, 8), shapes={"x": (1, "t")}, dims={"t": "1..64"})
    assert "attribute 'kept'" in message and net.kept == 0


def padded_if_needed(x):
    extra = -x.shape[1] % 4
    return (F.pad(x, (0, extra)) if extra else x).cumsum(1)


def limited(x):
    assert x.shape[1] <= 40
    return x * 2


def attention(x):
    q = torch.stack([x, x.sin()], -1)
    if x.shape[1] > 16:
        return F.scaled_dot_product_attention(q, q, q)
    return (q @ q.mT / 2**0.5).softmax(-1) @ q


@pytest.mark.parametrize(
    "function",
    [
        padded_if_needed,
        limited,
        attention,
        lambda x: torch.cat([part.tanh() for part in x.split(16, 1)], 1) if x.shape[1] > 32 else x.tanh(),
        lambda x: x.cumsum(1) if x.shape[1] > 1 else x,
    ],
)
def test_sides_that_compute_the_same_convert(function, tmp_path):
    options = LENGTH | {"dims": {"t": "1..40"}}
    check(function, tmp_path, (noise(1, 7),), (noise(1, 1),), (noise(1, 16),), (noise(1, 40),), **options)


def test_a_check_of_the_size_beyond_which_the_module_fails_is_no_branch(tmp_path):
    package = converted(Function(limited), tmp_path, noise(1, 7), **LENGTH)
    assert_same(package.predict({"xs_0": noise(1, 40).numpy()}), noise(1, 40) * 2)


def test_noise_beside_harmless_guards(tmp_path):
    net = Function(
        lambda x: (x + torch.randn_like(x)).t().reshape(-1) if x.shape[0] > 1 else x[0] + torch.randn_like(x)[0]
    )
    converted(net, tmp_path, noise(3, 4), shapes={"xs_0": ("h", "w")}, dims={"h": "1..8", "w": "1..8"})


@pytest.mark.parametrize(
    "test",
    [lambda a, b: a > 16 and b > 16, lambda a, b: a > 16 or b > 16, lambda a, b: a == b, lambda a, b: a * b % 5 == 0],
)
def test_an_exported_program_on_two_inputs(test, tmp_path):
    net = module_of(lambda self, x, Rest: -x if test(x.shape[0], Rest["y"].shape[0]) else x + Rest["y"].sum())
    flexible = {0: torch.export.Dim.AUTO}
    program = torch.export.export(net, (noise(4), {"y": noise(6)}), dynamic_shapes=(flexible, {"y": flexible}))
    torch.export.save(program, tmp_path / "net.pt2")
    torch.export.save(program.run_decompositions(), tmp_path / "core.pt2")
    for model in (program, program.run_decompositions(), tmp_path / "net.pt2", tmp_path / "core.pt2"):
        with pytest.raises(mil_lower.Error, match=r"does not hold .* Pass --dim|exported for dim 'x_dim0' in 2\.\.16"):
            converted(model, tmp_path, dims={"x_dim0": "2..32", "rest_y_dim0": "2..32"})
