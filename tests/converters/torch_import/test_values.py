"""Modules that look at a tensor's numbers in Python: checks, settled buffers and shortcuts."""

import math
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest

import mil_lower
from mil_lower.converters.reading import read_source
from mil_lower.converters.source import Request
from mil_lower.graph import Graph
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


def normalized(x):
    std = torch.as_tensor([0.2, 0.3, 0.4])
    if (std == 0).any():
        raise ValueError("std is zero")
    return (x - 0.5) / std


def asserted(x):
    assert x.min() > -1e9 and x.max() < 1e9, f"out of range: {x.max()}"
    assert not torch.isnan(x).any()
    torch._assert(torch.isfinite(x).all(), "not finite")
    torch._assert(x.ndim < 4, "too many axes")
    return x * 2


def raises_if_both(x):
    if x.mean() > 1e6 and x.std() < 1:
        raise ValueError("saturated")
    return x + 1


def warns(x):
    if x.abs().max() > 1:
        warnings.warn(f"clipped at {x.abs().max().item()}", stacklevel=1)
    return x.clamp(-1, 1)


def compares(x):
    p = x.softmax(-1)
    if not torch.allclose(p.sum(-1), torch.ones(len(p))) or torch.equal(p, -p):
        raise ValueError("not probabilities")
    return p


def categorical(x):
    chosen = torch.distributions.Categorical(logits=x, validate_args=True)
    return chosen.entropy(), chosen.log_prob(x.argmax(-1))


def lists_the_culprits(x):
    if math.isnan(x.sum().item()) or 1e9 in x:
        raise ValueError(f"bad numbers: {x[x > 1].tolist()}, {x.numpy()}")
    return x * 2


@pytest.mark.filterwarnings("ignore:clipped")
@pytest.mark.parametrize(
    "function", [normalized, asserted, raises_if_both, warns, compares, categorical, lists_the_culprits]
)
def test_checks_and_warnings(function, tmp_path):
    check(function, tmp_path, (noise(2, 3) / 9,), (noise(2, 3, seed=1) * 3,))


def test_a_check_does_not_print_debug_or_exit_while_it_is_traced(tmp_path, capsys):
    def function(x):
        if x.isnan().any():
            print("NaN!")
            breakpoint()
            sys.exit(1)
        return x * 2

    check(function, tmp_path, (noise(3),))
    assert "NaN!" not in capsys.readouterr().out


def test_a_check_that_cannot_be_traced_gets_advice(tmp_path):
    def function(x):
        assert np.isfinite(x.numpy()).all()
        return x * 2

    with pytest.raises(mil_lower.UnsupportedError, match=r"py:\d+: assert np.isfinite.*\n.*remove it"):
        converted(Function(function), tmp_path, noise(3))


def test_a_check_in_a_module_that_a_front_end_traces():
    from mil_lower.converters.torch_import.tracer import Tracer

    graph = Graph()
    graph.output(
        "y", Tracer(module_of(lambda self, x: asserted(x)))({"x": graph.input("x", "float32", (3,))})["output"]
    )
    assert graph.evaluate({"x": [1, 2, 3]})["y"].tolist() == [2, 4, 6]


def test_a_check_on_a_buffer_that_changes(tmp_path):
    def forward(self, x):
        assert self.calls < 1000
        self.calls += 1
        return x * self.calls

    package = converted(module_of(forward, {"calls": torch.zeros(1)}), tmp_path, noise(1))
    assert [package.predict({"x": [1.0]})["output"][0] for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("causal", [True, False])
def test_a_transformer_with_masks(causal, tmp_path):
    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(len(x))
        return self.body(x, x, tgt_mask=mask if causal else mask.T, src_mask=mask < 0)

    net = module_of(forward, body=nn.Transformer(8, 2, 1, 1, 8))
    check_module(net, tmp_path, noise(5, 1, 8), noise(9, 1, 8), shapes={"x": ("t", 1, 8)}, dims={"t": "2..9"})


def act_norm(self, x):
    if not self.initialized:
        self.shift.data.copy_(-x.mean(0))
        self.initialized.fill_(True)
    return x + self.shift


def by_settings(self, x):
    for _ in range(int(self.steps)):
        x = x.sin() if self.shift.abs().sum() > 0.1 else x.cos()
    kept = self.steps.expand(3).cumsum(0).gt(2).nonzero()[:, 0]
    return torch.stack([x[:, index] for index in kept.tolist()]) * float(self.steps)


def by_schedule(self, x):
    for step in self.shift.cpu().numpy():
        x = x * float(np.exp(step)) + 1
    return x


def pruned(self, x):
    kept = x[:, self.shift > 0]
    return sum(kept[:, index] for index in range(kept.shape[1])) * {2: 3.0, 4: 5.0}[self.steps.item()]


@pytest.mark.parametrize("forward", [act_norm, by_settings, by_schedule, pruned])
def test_numbers_from_buffers_that_never_change(forward, tmp_path):
    net = module_of(forward, {"initialized": torch.tensor(True), "steps": torch.tensor(2), "shift": noise(3)})
    check_module(net, tmp_path, noise(2, 3), noise(2, 3, seed=1))


def test_a_flexible_size_that_is_compared_with_a_buffer(tmp_path):
    net = module_of(lambda self, x: x * 2 if x.size(0) > self.limit else x + 1, {"limit": torch.tensor(8)})
    check_module(net, tmp_path, noise(4), noise(8), noise(9), shapes={"x": ("t",)}, dims={"t": "2..16"})


def test_a_branch_on_an_input_that_is_fixed(tmp_path):
    net = module_of(lambda self, x, rate: x[::2] if rate == 16000 else -x)
    package = converted(net, tmp_path, {"x": noise(4)}, fix={"rate": 16000})
    assert_same(package.predict({"x": noise(4).numpy()}), noise(4)[::2])


def test_a_branch_on_a_buffer_that_changes_is_refused(tmp_path):
    net = module_of(act_norm, {"initialized": torch.tensor(False), "shift": noise(3)})
    with pytest.raises(mil_lower.UnsupportedError, match=r"py:\d+: if not self.initialized\n.*call it once before"):
        converted(net, tmp_path, noise(2, 3))
    assert not net.initialized and torch.equal(net.shift, noise(3))


def routed(skips):
    def forward(self, x):
        chosen, y = self.router(x).argmax(-1), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            if skips(mask := chosen == index):
                continue
            y[mask] = expert(x[mask])
        return y

    return forward


def one_hot_routed(self, x):
    weights, chosen = self.router(x).softmax(-1).topk(2)
    masks, y = F.one_hot(chosen, 3).permute(2, 1, 0), torch.zeros_like(x)
    for index, expert in enumerate(self.experts):
        place, rows = torch.where(masks[index])
        if rows.shape[0] == 0:
            continue
        y.index_add_(0, rows, expert(x[None, rows].reshape(-1, 4)) * weights[rows, place, None])
    return y


def routed_twice(self, x):
    chosen, y = self.router(x).topk(1).indices, torch.zeros_like(x)
    for index, expert in enumerate(self.experts):
        if (chosen[:, 0] == index).any():
            y[chosen[:, 0] == index] = expert(x[chosen[:, 0] == index])
    return y


def sorted_routed(self, x):
    chosen = self.router(x).argmax(-1)
    order, start, parts = chosen.argsort(stable=True), 0, []
    for expert, count in zip(self.experts, F.one_hot(chosen, 3).sum(0).tolist(), strict=True):
        if count == 0:
            continue
        parts.append(expert(x[order][start : start + count]))
        start += count
    return torch.zeros_like(x).index_copy(0, order, torch.cat(parts))


def routed_with_weights(self, x):
    weights, chosen = self.router(x).topk(2)
    y = torch.zeros_like(x)
    for index, expert in enumerate(self.experts):
        hits = chosen == index
        if (rows := hits.any(-1)).any():
            y[rows] += expert(x[rows]) * weights[hits][:, None]
    return y


def looped(busy):
    def forward(self, x):
        chosen, y = self.router(x).argmax(-1), torch.zeros_like(x)
        for index in busy(chosen):
            (rows,) = torch.where(chosen == index)
            y.index_add_(0, rows, self.experts[index](x[rows]))
        return y

    return forward


@pytest.mark.parametrize(
    "forward",
    [
        routed_with_weights,
        looped(lambda chosen: (F.one_hot(chosen, 3).sum(0) > 0).nonzero()),
        looped(lambda chosen: chosen.unique().tolist()),
        looped(lambda chosen: [i for i, n in enumerate(torch.bincount(chosen, minlength=3).tolist()) if n]),
        looped(lambda chosen: [i for i, n in enumerate(chosen.bincount().cpu().numpy()) if n]),
        looped(lambda chosen: [i for i in range(3) if i in chosen]),
        routed(lambda mask: not mask.any()),
        routed(lambda mask: mask.sum() == 0),
        routed(lambda mask: len(mask.nonzero()) < 1),
        one_hot_routed,
        routed_twice,
        sorted_routed,
    ],
)
def test_experts_that_are_skipped(forward, tmp_path):
    torch.manual_seed(0)
    net = module_of(forward, router=nn.Linear(4, 3), experts=nn.ModuleList(nn.Linear(4, 4) for _ in range(3)))
    check_module(net, tmp_path, noise(9, 4), noise(1, 4).repeat(9, 1))


def test_skipped_experts_in_bfloat16_and_beside_noise(tmp_path):
    def forward(self, x):
        return routed(lambda mask: not mask.any())(self, x.to(self.router.weight.dtype)) + self.noise(x)

    torch.manual_seed(0)
    parts = {"router": nn.Linear(4, 3), "experts": nn.ModuleList(nn.Linear(4, 4) for _ in range(3))}
    net, x = module_of(forward, noise=lambda x: 1e-6 * torch.rand_like(x), **parts), noise(1, 4).repeat(9, 1)
    check_module(net, tmp_path, noise(9, 4), x)
    net.noise = torch.zeros_like
    package = converted(net.bfloat16(), tmp_path, noise(9, 4))
    assert_same(package.predict({"x": x.numpy()}), net.float()(x))


def offset_by_largest(x):
    kept = x[x > 0.5]
    if kept.numel() == 0:
        return torch.empty(0)
    return kept + kept.max()


def truncated(x):
    kept = x[x > 0.5]
    if len(kept) > 20:
        kept = kept[:20]
    return kept


def without_nans(x):
    return torch.nan_to_num(x) if x.isnan().any() else x + 0


def without_negatives(x):
    y = x * 2
    return y.clamp(min=0) if (y < 0).any() else y


@pytest.mark.parametrize("function", [offset_by_largest, truncated, without_nans, without_negatives])
def test_shortcuts(function, tmp_path):
    check(function, tmp_path, (noise(30),), (-noise(30).abs(),), (noise(30).abs() + 1,))


def test_a_shortcut_that_every_sample_takes(tmp_path):
    check(lambda x: offset_by_largest(x.tanh() - 2), tmp_path, (noise(30),))


def test_two_ways_that_differ_only_in_the_order_of_ties(tmp_path):
    def function(x, sorts_as_it_likes=True):
        kept = x[x > -9]
        return kept[kept.sign().argsort(stable=not sorts_as_it_likes or bool(len(kept) <= 200))]

    source = read_source(Function(function), Request(inputs=noise(300)))
    assert_same(source.functions["main"].evaluate({"xs_0": noise(300).numpy()}), function(noise(300), False))


def test_ties_in_a_shortcut_that_only_the_graph_can_follow(tmp_path):
    def function(x):
        kept = x[x > 0.5]
        places = x.sign().topk(200).indices
        return places, kept + kept.max() if len(kept) else kept

    graph = read_source(Function(function), Request(inputs=noise(300))).functions["main"]
    assert sorted(graph.evaluate({"xs_0": -np.ones(300, np.float32)})["output_0"]) == list(range(200))


def test_a_comparison_that_rounding_tips_is_no_difference(tmp_path, monkeypatch):
    def function(x):
        y = x.sin()
        if (mask := x > 1e6).any():
            y = torch.where(mask, 0, y) + 1e-7
        return y > edge

    # A number that the first trial happens to meet.
    first = noise(8) * (1 + 0.1 * torch.from_numpy(np.random.default_rng(1).standard_normal(8, np.float32)))
    edge = first.sin()[0].item() + 5e-8
    check(function, tmp_path, (noise(8),))
    monkeypatch.setattr("mil_lower.converters.torch_import.shortcuts._NUDGES", ())
    with pytest.raises(mil_lower.UnsupportedError, match="gives another result"):
        converted(Function(function), tmp_path, noise(8))


@pytest.mark.parametrize(
    ("function", "padded", "whole"),
    [
        (lambda x, mask: x + 0 if mask.all() else x * mask, [True, False], [True, True]),
        (lambda x, mask: x + 0 if torch.all(mask == 1) else x.masked_fill(mask[:, None] == 0, -9), [1, 0], [1, 1]),
        (lambda x, n: x * (torch.arange(2) < n[:, None]) if (n < 2).any() else x + 0, [2, 1], [2, 2]),
    ],
)
def test_a_shortcut_for_inputs_without_padding(function, padded, whole, tmp_path):
    net = module_of(lambda self, x, mask: function(x, mask))
    check_module(net, tmp_path, *({"x": noise(2, 2), "mask": torch.tensor(mask)} for mask in (padded, whole)))


def test_a_limit_beyond_the_traced_size(tmp_path):
    def cut_to(count):
        return lambda x: kept[:count] if len(kept := x[x > 0]) > 100 else kept

    flexible = {"shapes": {"xs_0": ("t",)}, "dims": {"t": "2..200"}}
    check(cut_to(100), tmp_path, (noise(10),), (noise(170).abs(),), **flexible)
    with pytest.raises(mil_lower.UnsupportedError, match="gives another result"):
        converted(Function(cut_to(50)), tmp_path, noise(10), **flexible)


def mean_or_zero(x):
    kept = x[x > 0]
    return kept.mean() if len(kept) else torch.zeros(())


def centred_if_several(x):
    kept = x[x > -99]
    return kept - kept.mean() if len(kept) > 1 else kept


def mean_of_the_busy(x):
    parts = [x[mask].sum() for limit in (-1, 0) if (mask := x > limit).any()]
    return torch.stack(parts).mean()


def halved_until_small(x):
    while x.abs().max() > 1:
        x = x / 2
    return x


def divided(x, by):
    if not isinstance(by, float):
        raise TypeError("not a float")
    return x / by


def both(x):
    a, b = bool(x[0] > 9), bool(x[1] > 9)
    return -x if a and b else x + 0


def clamped_after_norm(clamp):
    def function(x):
        y = F.layer_norm(x, (6,))
        return clamp(y, max=2.1) if (y > 2.23).any() else y

    return function


def hidden_by(decide):
    return lambda x: decide(torch.where(mask, 0, x / 2) if (mask := x > 50).any() else x)


@pytest.mark.parametrize(
    "function",
    [
        clamped_after_norm(torch.clamp),
        clamped_after_norm(torch.clamp_),
        hidden_by(torch.argmax),
        hidden_by(lambda y: y[y > 1e9]),
        lambda x: {"y": x * 2, "kept": kept if len(kept := x[x > 0]) else None},
        lambda x: {"y": x * mask} if (mask := x > 0).any() else {"y": x * 0, "was_empty": torch.ones(1)},
        lambda x: x[places[0, 0]] if len(places := (x > 0).nonzero()) else x[0],
        lambda x: x[:3].topk(2).indices.bincount(),
        lambda x: torch.stack([x[i] * 2 for i in (x > 0).nonzero()]),
        lambda x: torch.from_numpy(x.argsort().numpy()),
        mean_or_zero,
        centred_if_several,
        mean_of_the_busy,
        halved_until_small,
        both,
        lambda x: divided(x, x.max().item()) if x.max() > 50 else x + 0,
        lambda x: x.clamp(-5, 5) if (x.abs() > 10).any() else x + 0,
        lambda x: x.clamp(-255, 255) if (x.abs() > 1000).any() else x + 0,
        lambda x: x / 255 if x.max() > 1 else x + 0,
        lambda x: x * torch.tensor(2.0 if x.max() > 1 else 3.0),
        lambda x: torch.stack([row * 2 for row in x[x > 0]]),
        lambda x: torch.from_numpy(x.numpy() * 2),
    ],
)
def test_what_the_numbers_do_decide_is_refused_with_its_line(function, tmp_path):
    with pytest.raises(mil_lower.UnsupportedError, match=r"test_values.py:\d+: .*\n.*(torch\.|PyTorch's ops)"):
        converted(Function(function), tmp_path, noise(6))


def test_a_shortcut_on_integers_is_tried_up_to_its_limit(tmp_path):
    with pytest.raises(mil_lower.UnsupportedError, match="gives another result"):
        converted(Function(lambda ids: ids % 500 if (ids >= 1000).any() else ids + 0), tmp_path, torch.arange(4))


def test_an_attribute_that_only_a_shortcut_assigns(tmp_path):
    def forward(self, x):
        y = x * self.gain if self.is_read else x
        if (mask := x > 0).any():
            return torch.where(mask, y * 2, y)
        self.gain *= 2
        return y

    check_module(module_of(forward, gain=1.0, is_read=False), tmp_path, noise(4), -noise(4).abs())
    with pytest.raises(mil_lower.UnsupportedError, match="keeps state in the attribute 'gain'"):
        converted(module_of(forward, gain=1.0, is_read=True), tmp_path, noise(4))


def test_an_attribute_that_only_the_other_side_assigns(tmp_path):
    def turns_down(self, x):
        y = x * self.gain
        if y.max() > 8:
            self.gain *= 0.5
        return y

    def takes_note(self, x):
        if not self.has_warned and x.max() > 8:
            self.has_warned = True
            self.count += 1
        return x * 2

    with pytest.raises(mil_lower.UnsupportedError, match="keeps state in the attribute 'gain'"):
        converted(net := module_of(turns_down, gain=1.0), tmp_path, noise(4))
    assert net.gain == 1
    check_module(net := module_of(takes_note, has_warned=False, count=0), tmp_path, noise(4))
    assert (net.has_warned, net.count) == (False, 0)


@pytest.mark.parametrize("add", [torch.Tensor.add_, torch.Tensor.add])
def test_a_shortcut_that_skips_a_write_is_refused(add, tmp_path):
    def forward(self, x):
        if (x > 0).any():
            self.heard = add(self.heard, 1)
        return x * (self.heard > 500)

    with pytest.raises(mil_lower.UnsupportedError, match="the other side of this branch gives another result"):
        converted(module_of(forward, {"heard": torch.zeros(())}), tmp_path, noise(4))


def test_a_shortcut_beside_state(tmp_path):
    def forward(self, x):
        if len(kept := x[x > 0]):
            self.total = self.total + kept.sum()
        return x + self.total

    check_module(module_of(forward, {"total": torch.zeros(())}), tmp_path, noise(4), -noise(4).abs(), noise(4))


def test_a_symbolic_key_is_not_taken_to_be_missing(tmp_path):
    flexible = {"shapes": {"xs_0": ("t",)}, "dims": {"t": "2..200"}}
    check(lambda x: x * {77: 2.0, 99: 3.0}.get(x.size(0), 1.0), tmp_path, (noise(6),), (noise(77),), **flexible)
    with pytest.raises(mil_lower.UnsupportedError, match=r"test_values.py:\d+"):
        converted(Function(lambda x: x * {77: 2.0}.get(x.argmax().item(), 1.0)), tmp_path, noise(6), **flexible)


def test_a_python_type_as_a_dtype_gets_advice(tmp_path):
    net = Function(lambda x: x[: int(len(x) / 2)].to(int))
    with pytest.raises(mil_lower.UnsupportedError, match=r"write torch\.int64"):
        converted(net, tmp_path, noise(6), shapes={"xs_0": ("t",)}, dims={"t": "2..9"})


def test_caches_in_weak_dicts_and_thread_locals(tmp_path):
    tables, local = weakref.WeakKeyDictionary(), threading.local()

    def forward(self, x):
        if self not in tables:
            tables[self], local.table = torch.arange(4.0), torch.ones(4)
        return x * tables[self] + local.table

    package = converted(net := module_of(forward), tmp_path, noise(4))
    assert not tables and not vars(local)
    assert_same(package.predict({"x": noise(4).numpy()}), net(noise(4)))


def test_a_norm_and_a_resize_of_what_may_be_no_rows(tmp_path):
    def forward(self, x):
        y = torch.zeros(4, 2, 6, 6)
        if (mask := x[:, 0, 0, 0] > 0).any():
            y[mask] = F.interpolate(self.norm(self.grow(x[mask])), size=6) + x[mask].max()
        return y

    net = module_of(forward, grow=nn.ConvTranspose2d(2, 2, 2, 2), norm=nn.BatchNorm2d(2))
    check_module(net, tmp_path, noise(4, 2, 2, 2), -noise(4, 2, 2, 2).abs())


def test_a_convolution_of_what_may_be_no_rows(tmp_path):
    def function(x):
        kept = x[x[:, 0, 0] > 0]
        return F.conv1d(kept, torch.ones(2, 2, 3)) + kept.max() if len(kept) else torch.empty(0, 2, 3)

    check(function, tmp_path, (noise(6, 2, 5),), (-noise(6, 2, 5).abs(),))
