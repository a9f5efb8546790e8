import numpy as np
import pytest

from mil_lower.apple import mb, types
from tests.mil_lower.simulator.programs import f32, run

WHOLE = ["fp16", "fp32", "int8", "uint8", "int16", "uint16", "int32"]
SUB_BYTE = ["uint1", "uint2", "uint3", "uint4", "uint6"]


def values(name, count):
    builtin = types.string_to_builtin(name)
    low, high = (-8, 8) if name[0] != "u" else (0, 2 ** min(builtin.get_bitwidth(), 8))
    return np.random.default_rng(0).integers(low, high, count).astype(types.nptype_from_builtin(builtin))


def use(name, array):
    if name in WHOLE:
        return mb.cast(x=array, dtype="fp32")
    if name == "int4":
        return mb.constexpr_blockwise_shift_scale(data=array, scale=f32(1))
    lut = np.arange(2 ** int(name[-1]), dtype=np.float32).reshape(1, -1, 1)
    return mb.constexpr_lut_to_dense(indices=array, lut=lut)


@pytest.mark.parametrize("count", [5, 37], ids=["protobuf", "weight-file"])
@pytest.mark.parametrize("name", [*WHOLE, "int4", *SUB_BYTE])
def test_every_type_reads_back_as_coremltools_wrote_it(name, count, tmp_path):
    array = values(name, count)
    (got,) = run(tmp_path, lambda x: mb.add(x=x, y=use(name, array)), f32(0))
    assert got.tolist() == array.tolist()
