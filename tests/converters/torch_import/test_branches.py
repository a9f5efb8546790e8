"""A branch on a flexible size is right over the whole range, or is refused with a range that would do."""

import re

import pytest

import mil_lower
from tests.converters.torch_import.modules import Function, assert_same, check, converted, module_of, noise, torch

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


def when_long(other):
    return lambda x: other(x) if x.shape[1] > 32 else x + 0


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
        (when_long(lambda x: x + 0.1 * torch.randn_like(x)), noise(1, 8)),
        (when_long(lambda x: x if x.sum() > 1e9 else -x), noise(1, 8)),
        (when_long(lambda x: x.view(-1, 5).flip(1).view(1, -1)), noise(1, 8)),  # It fails at both ends.
        (when_long(lambda x: -x if x.shape[1] == 50 else x), noise(1, 8)),
        (dithered, noise(1, 8)),
    ],
)
def test_a_difference_that_the_sample_does_not_show(function, sample, tmp_path):
    message = refusal(Function(function), tmp_path, sample, **LENGTH)
    assert re.search(r"assumes t <= 32 \(test_branches.py:\d+\). Pass --dim t=1..32$", message)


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
    net = Function(lambda x: -x if test(x.shape[1]) else x + 0)
    message = refusal(net, tmp_path, torch.zeros(1, 8), **LENGTH | {"dims": {"t": sizes}})
    assert "test_branches.py:" in message and message.endswith(f"Pass --dim {advice}")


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
    refusal(Function(lambda x: -x if test(*x.shape) else x + 0), tmp_path, torch.zeros(8, 9), **PICTURE)


@pytest.mark.parametrize("lengths", [(4, 4), (4, 6)])
def test_a_condition_on_two_inputs(lengths, tmp_path):
    net = Function(lambda a, b: a + b if a.shape == b.shape else a + b.mean())
    message = refusal(net, tmp_path, tuple(map(torch.zeros, lengths)), **PAIR)
    assert re.search(r"assumes (a [=!]= b|b [=!]= a) ", message)


def test_a_condition_inside_an_op_is_given_the_line_that_calls_it(tmp_path):
    net = Function(lambda x: torch.cat([part - part.mean() for part in x.split(16, 1)], 1))
    message = refusal(net, tmp_path, torch.zeros(1, 8), **LENGTH)
    assert re.search(r"at t=17, .* \(test_branches.py:\d+\). Pass --dim t=1..16$", message)


def test_a_mask_that_only_long_inputs_ignore(tmp_path):
    net = module_of(lambda self, x, mask: x + 0 if x.shape[0] > 16 else x * mask)
    options = {"shapes": {"x": ("t",), "mask": ("t",)}, "dims": {"t": "2..32"}}
    refusal(net, tmp_path, {"x": noise(4), "mask": torch.ones(4, dtype=torch.int64)}, **options)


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
        remembers_only_if_long,
        differs_after_many_calls,
    ],
)
def test_a_difference_in_the_state(forward, tmp_path):
    net = module_of(forward, {"last": torch.zeros(1, 1)}, kept=0)
    message = refusal(net, tmp_path, torch.ones(1, 8), shapes={"x": (1, "t")}, dims={"t": "1..64"})
    assert "test_branches.py:" in message and not net.last.any() and net.kept == 0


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
