"""Caches, numbers from sizes, packed sequences, scans and fake quantization."""

import functools
import math
import sys
from collections import OrderedDict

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

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
nn, F, rnn = torch.nn, torch.nn.functional, torch.nn.utils.rnn

LENGTH = {"shapes": {"xs_0": (1, "t")}, "dims": {"t": "2..40"}}
PICTURE = {"shapes": {"xs_0": (1, 2, "h", "w")}, "dims": {"h": "8..40", "w": "8..40"}}
TABLES, LAST = OrderedDict(), None


def ramp(n):
    return torch.arange(n).float().sqrt()


remembered = functools.lru_cache(maxsize=4)(ramp)


class Tables:
    by_length = {}  # noqa: RUF012

    @staticmethod
    @functools.cache
    def ramp(n, dtype):
        return ramp(n).to(dtype)


def in_a_global(x):
    key = (x.shape[1], x.dtype, str(x.device))
    if key not in TABLES:
        TABLES[key] = ramp(x.shape[1])
    return x + TABLES[key]


def in_a_default(x, cache={}):  # noqa: B006
    return x + cache.setdefault(x.shape, ramp(x.shape[1]))


def grown(x):
    global LAST
    if LAST is None or len(LAST) < x.shape[1]:
        LAST = ramp(x.shape[1])
    return x + LAST[: x.shape[1]]


def caches():
    sizes = remembered.cache_info().currsize, Tables.ramp.cache_info().currsize
    return list(TABLES), list(Tables.by_length), list(in_a_default.__defaults__[0]), id(LAST), sizes


@pytest.mark.parametrize(
    "function",
    [
        in_a_global,
        in_a_default,
        grown,
        lambda x: x + remembered(x.shape[1]),
        lambda x: x + Tables.ramp(x.shape[1], dtype=x.dtype),
        lambda x: x + Tables.by_length.setdefault(x.shape[1], ramp(x.shape[1])),
    ],
)
def test_cached_tables_convert_and_stay_as_they_were(function, tmp_path):
    for length, options in [(7, {}), (9, LENGTH)]:  # The second time, the cache holds another length.
        before = caches()
        package = converted(Function(function), tmp_path, noise(1, length), **options)
        assert caches() == before
        x = noise(1, 21 if options else length)
        assert_same(package.predict({"xs_0": x.numpy()}), x + ramp(x.shape[1]))
        assert_same({"": function(x).numpy()}, x + ramp(x.shape[1]))


LIBRARY = """
import functools, torch
PLACES, EMPTY = torch.arange(64.0), None

@functools.cache
def remembered(n):
    return PLACES[:n].sqrt()

def in_globals(n):
    return globals().setdefault(f"table_{n}", PLACES[:n].sqrt())

class Tables:
    pass
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """The name of a file that is installed, and has none of the module's layers."""
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "tables_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    yield "tables_library"
    del sys.modules["tables_library"]


def kept(owner, name, n):
    if getattr(owner, name, None) is None:
        setattr(owner, name, ramp(n))
    return getattr(owner, name)


@pytest.mark.parametrize(
    "table",
    [
        lambda file, n: kept(file, "EMPTY", n),
        lambda file, n: kept(file, "NEW", n),
        lambda file, n: kept(file.Tables, f"of_{n}", n),
        lambda file, n: file.in_globals(n),
    ],
)
def test_a_cache_in_an_attribute_of_another_file(table, library, tmp_path):
    file, x = __import__(library), noise(5)
    before = dict(vars(file)), dict(vars(file.Tables))
    package = converted(Function(lambda x: x + table(file, len(x))), tmp_path, x)
    assert (vars(file), vars(file.Tables)) == before
    assert_same(package.predict({"xs_0": x.numpy()}), x + ramp(5))


def test_a_file_that_is_first_imported_in_forward(library, tmp_path):
    def function(x):
        from tables_library import remembered

        return x + remembered(x.shape[1])

    check(function, tmp_path, (noise(1, 5),), (noise(1, 9),), **LENGTH)


def test_state_in_a_new_attribute_of_a_class_is_refused(tmp_path):
    def forward(self, x):
        y, type(self).last = x + getattr(self, "last", 0), x
        return y

    with pytest.raises(mil_lower.UnsupportedError, match="state in the attribute 'last'"):
        converted(net := module_of(forward), tmp_path, noise(3))
    assert not hasattr(net, "last")


def test_a_failed_export_leaves_no_fake_tensor(tmp_path):
    with pytest.raises(mil_lower.UnsupportedError):
        converted(Function(lambda x: (in_a_global(x) + remembered(3)).numpy()), tmp_path, noise(1, 3))
    assert type(in_a_global(noise(1, 3))) is type(remembered(3)) is torch.Tensor


def test_a_size_that_is_looked_up_is_no_cache(tmp_path):
    gains = {16: 2.0}
    check(lambda x: x * gains.get(x.shape[1], 1.0), tmp_path, (noise(1, 8),), (noise(1, 16),), **LENGTH)


def test_state_in_a_global_is_refused(tmp_path):
    history = []
    with pytest.raises(mil_lower.UnsupportedError, match="state in the attribute 'history"):
        converted(Function(lambda x: history.append(x) or sum(history)), tmp_path, noise(3))
    assert not history


def test_a_weight_that_is_masked_in_each_call(tmp_path):
    def forward(self, x):
        self.layer.weight.data *= self.mask
        return self.layer(x)

    net = module_of(forward, {"mask": torch.ones(3, 3).tril()}, layer=nn.Linear(3, 3))
    package = converted(net, tmp_path, noise(3))
    assert net.layer.weight.all()
    assert_same(package.predict({"x": noise(3).numpy()}), net(noise(3)))
    net.mask = net.mask / 2
    with pytest.raises(mil_lower.UnsupportedError, match=r"changes 'layer\.weight'"):
        converted(net, tmp_path, noise(3))


def padded_to_stride(x):
    h, w = (int(math.ceil(float(n) / 8.0) * 8.0) for n in x.shape[2:])
    return F.pad(x, (0, w - x.shape[3], 0, h - x.shape[2]))


@pytest.mark.parametrize(
    "function",
    [
        padded_to_stride,
        lambda x: x[..., : int(x.shape[2] * 0.7), : round(x.shape[3] / 3)] / math.sqrt(len(x[0, 0])),
        lambda x: x[..., : int(math.sqrt(x.shape[2])), : int(x.shape[3] * 8 / x.shape[2] ** 0.9) + 1],
        lambda x: F.max_pool2d(x, kernel_size=x.size()[2:]),
        lambda x: nn.AvgPool2d((x.size(2), 2), stride=2)(x),
        lambda x: F.max_pool1d(x[0], x.size(3)).squeeze(2),
        lambda x: F.lp_pool2d(x, 2, x.shape[2:], stride=x.shape[2:]) + nn.AdaptiveMaxPool2d((1, None))(x),
    ],
)
def test_numbers_from_flexible_sizes(function, tmp_path):
    check(function, tmp_path, (noise(1, 2, 12, 20),), (noise(1, 2, 33, 8),), (noise(1, 2, 16, 39),), **PICTURE)
    assert not {"int", "len", "float"} & globals().keys() and type(math) is type(pytest)


def last_states(self, x, lengths):
    packed = rnn.pack_padded_sequence(x, lengths.tolist(), batch_first=True, enforce_sorted=False)
    return self.layer(packed)[1]


def to_the_longest(self, x, lengths):
    packed = rnn.pack_padded_sequence(x.transpose(0, 1), lengths.cpu().numpy(), enforce_sorted=False)
    return rnn.pad_packed_sequence(self.layer(packed)[0], padding_value=-1.0)


def on_the_data(self, x, lengths):
    packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    packed = self.layer(packed._replace(data=packed.data.tanh()))[0]
    return packed.data, rnn.pad_packed_sequence(packed, batch_first=True, total_length=14)[0]


@pytest.mark.parametrize(
    "forward, layer", [(last_states, nn.LSTM), (to_the_longest, nn.GRU), (on_the_data, nn.RNN), (last_states, nn.GRU)]
)
def test_packed_sequences(forward, layer, tmp_path):
    net = module_of(forward, layer=layer(3, 4, 2, bidirectional=True))
    inputs = [{"x": noise(3, t, 3), "lengths": torch.tensor(n)} for t, n in [(5, [5, 2, 3]), (12, [1, 10, 7])]]
    check_module(net, tmp_path, *inputs, shapes={"x": (3, "t", 3)}, dims={"t": "2..12"})


def test_a_padded_sequence_that_is_added_to_its_input(tmp_path):
    def forward(self, x, lengths):
        return x + to_the_longest(self, x, lengths)[0].transpose(0, 1)

    inputs = [{"x": noise(2, 5, 3), "lengths": torch.tensor(n)} for n in ([2, 5], [1, 1])]
    check_module(module_of(forward, layer=nn.GRU(3, 3)), tmp_path, *inputs)


def test_a_packed_input_is_refused(tmp_path):
    with pytest.raises(mil_lower.UnsupportedError, match="call pack_padded_sequence in forward"):
        converted(nn.GRU(3, 3), tmp_path, {"input": rnn.pack_sequence([noise(2, 3)])})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_scripted", [False, True])
def test_an_encoder_leaves_zeros_for_padding_as_in_inference(is_scripted, tmp_path):
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2, nn.LayerNorm(4)).eval()
    at_the_end, within = (torch.tensor([[0, 0, 0], row]).bool() for row in ([0, 1, 1], [1, 0, 1]))
    inputs = [{"src": noise(2, 3, 4), "src_key_padding_mask": mask} for mask in (at_the_end, within)]
    with torch.no_grad():
        assert not net(**inputs[0])[1, 1:].any() and net(**inputs[1]).all()
        check_module(torch.jit.script(net) if is_scripted else net, tmp_path, *inputs)


def test_a_hook_is_given_the_arguments(tmp_path):
    net = module_of(lambda self, x: x + 1)
    net.register_forward_pre_hook(lambda _, given: given[0] * 2)
    assert_same(converted(net, tmp_path, noise(3)).predict({"x": noise(3).numpy()}), net(noise(3)))


@pytest.mark.parametrize("length", [3, 12])
def test_scans(length, tmp_path):
    from torch._higher_order_ops import scan
    from torch._higher_order_ops.map import map as map_rows

    def function(x):
        def step(state, row):
            return (state[0] * 0.5 + row * x[0, 0], state[1] + 1), (state[0] - row).sin()

        return (
            scan(step, (torch.zeros(2), torch.zeros(())), x, reverse=True),
            map_rows(lambda row: row.cumsum(0), x),
        )

    x = noise(length, 2)
    package = converted(torch.export.export(Function(function), (x,)), tmp_path)
    state, rows = torch.zeros(2), []
    for row in x.flip(0):
        state, rows = state * 0.5 + row * x[0, 0], [(state - row).sin(), *rows]
    want = state, torch.tensor(float(length)), torch.stack(rows), x.cumsum(1)
    assert_same(package.predict({"xs_0": x.numpy()}), want)


def test_an_associative_scan(tmp_path):
    from torch._higher_order_ops import associative_scan

    def function(x):
        def combine(a, b):
            return a[0] * b[0], b[0] * a[1] + b[1]

        return associative_scan(combine, (x.sigmoid(), x), dim=1, reverse=True, combine_mode="generic")

    check(function, tmp_path, (noise(1, 6),), (noise(1, 11),), **LENGTH)


def trained_for_int8(backend, version):
    q = torch.ao.quantization
    torch.manual_seed(0)
    net = nn.Sequential(q.QuantStub(), nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), q.DeQuantStub())
    net = q.fuse_modules_qat(net, [["1", "2", "3"]])
    net.qconfig = q.get_default_qat_qconfig(backend, version)
    q.prepare_qat(net, inplace=True)(noise(4, 8, 5, 5))
    return net


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("backend, version", [("x86", 1), ("x86", 0), ("qnnpack", 0)])
def test_a_model_that_was_trained_for_int8(backend, version, tmp_path):
    net, x = trained_for_int8(backend, version), noise(1, 8, 5, 5)
    with pytest.raises(mil_lower.UnsupportedError, match="disable_observer"):
        converted(net, tmp_path, x)
    net.apply(torch.ao.quantization.disable_observer)
    got = converted(net, tmp_path, x).predict({"input": x.numpy()})
    assert b"constexpr_" in (tmp_path / "model.mlpackage/Data/com.apple.CoreML/model.mlmodel").read_bytes()
    assert_same(got, net.eval()(x))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_model_that_was_calibrated_for_int8(tmp_path):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    torch.manual_seed(0)
    net, x = module_of(lambda self, x: self.layer(x).relu(), layer=nn.Conv2d(8, 16, 3)).eval(), noise(1, 8, 5, 5)
    observed = quantize_fx.prepare_fx(net, get_default_qconfig_mapping("x86"), (x,))
    check_module(observed, tmp_path, x)
    check_module(quantize_fx.convert_to_reference_fx(observed), tmp_path, x)
    assert b"constexpr_" in (tmp_path / "model.mlpackage/Data/com.apple.CoreML/model.mlmodel").read_bytes()
    with_kernels = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(5, 5)))
    for model in (with_kernels, torch.jit.trace(with_kernels, x)):
        with pytest.raises(mil_lower.UnsupportedError, match=r"as it was before .*quantize_dynamic"):
            converted(model, tmp_path, x)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_quantizer_that_has_learnt_its_scale(tmp_path):
    from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

    quantizer = _LearnableFakeQuantize(torch.ao.quantization.MinMaxObserver, quant_min=0, quant_max=15)
    quantizer(noise(9))
    check_module(quantizer.enable_param_learning(), tmp_path, {"X": noise(9, seed=1)})


def test_quantizing_ops(tmp_path):
    import torch.ao.quantization.fx._decomposed

    def function(x):
        ops, scales, zeros = torch.ops.quantized_decomposed, torch.tensor([0.1, 0.02]), torch.tensor([3, -1])
        limits = (-128, 127, torch.int8)
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15),
            torch.fake_quantize_per_tensor_affine(x, 1e-3, 0, -32768, 32767),
            torch.fake_quantize_per_channel_affine(x, scales, zeros.int(), 1, -8, 7),
            torch._fake_quantize_learnable_per_channel_affine(x, scales, zeros + 0.3, 1, -8, 7),
            torch._fake_quantize_learnable_per_tensor_affine(x, scales[:1], zeros[:1] + 0.6, -8, 7),
            ops.dequantize_per_tensor(ops.quantize_per_tensor(x, 0.01, 5, *limits), 0.01, 5, *limits),
            ops.dequantize_per_channel(
                ops.quantize_per_channel(x, scales, zeros, 1, *limits), scales, zeros, 1, *limits
            ),
        )

    check(function, tmp_path, (noise(9, 2),))
