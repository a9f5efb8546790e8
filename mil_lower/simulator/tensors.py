"""MIL's tensor types, and how the simulator holds them.

An fp16 tensor is held as float32 whose values are all fp16 numbers: NumPy has no fast fp16 arithmetic and casts
slowly. A sub-byte integer takes a byte.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mil_lower.graph.errors import UnsupportedError
from mil_lower.package.program import Type, Value

Array = NDArray[Any]

SUB_BYTE_BITS = {"int4": 4, "uint1": 1, "uint2": 2, "uint3": 3, "uint4": 4, "uint6": 6}
_NUMPY_NAMES = {
    **{f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
    **{name: "uint8" if name.startswith("u") else "int8" for name in SUB_BYTE_BITS},
    "bool": "bool",
    "string": "U",
}


@dataclass(frozen=True)
class TensorType:
    name: str  # MIL's name for the dtype.
    dtype: np.dtype[Any]  # What the caller sees.
    held_as: np.dtype[Any]  # What kernels see.
    shape: tuple[int | None, ...] | None
    """A dim is None if it is known only at run time. The whole shape is None if even the rank is unknown."""

    def allows(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(d in (None, n) for d, n in zip(self.shape, shape, strict=True))

    def hold(self, array: Array, *, overwrite: bool = False) -> Array:
        """`array` rounded to this type. With `overwrite`, the result may take its memory."""
        if array.dtype == np.float16 and self.held_as == np.float32:
            return widen_fp16(array)
        held = array.astype(self.held_as, copy=False)
        return round_to_fp16(held, overwrite=overwrite) if self.name == "fp16" else held

    def copy_out(self, held: Array) -> Array:
        """A new array in the dtype that the caller sees."""
        return _narrow(held) if self.name == "fp16" and held.size > FEW else np.array(held, self.dtype, order="C")


@lru_cache(maxsize=4096)
def tensor_type(declared: Type) -> TensorType | None:
    """How the simulator holds a tensor or a state of this type. None for a list or a dictionary."""
    name = declared.dtype
    if name is None:
        return None
    if name not in _NUMPY_NAMES:
        raise UnsupportedError(f"The simulator has no data type {name}. Run the package with Core ML on a Mac.")
    dtype = np.dtype(_NUMPY_NAMES[name])
    held_as = np.dtype(np.float32) if name == "fp16" else dtype
    return TensorType(name, dtype, held_as, declared.shape if declared.has_fixed_rank else None)


def tensor_types(values: Iterable[Value]) -> dict[str, TensorType]:
    """The types of those values that are tensors or states, by name."""
    return {value.name: declared for value in values if (declared := tensor_type(value.type))}


FEW = 2048  # Up to this many elements, NumPy's own casts are quicker than the passes below.
CHUNK = 1 << 16  # Small enough that those passes stay in the CPU's cache.
_EXPONENT = np.uint32(0x7F800000)
_LOWEST, _HIGHEST, _TEN = (np.uint32(bits << 23) for bits in (127 - 14, 127 + 15, 10))  # As fp32's exponent fields.
_REBIAS = 2.0**112  # Between fp16's exponent field and fp32's.


def round_to_fp16(x: Array, *, overwrite: bool = False) -> Array:
    """The fp16 numbers nearest to float32 `x`, ties to even, as float32. With `overwrite`, it may round in place."""
    if x.size <= FEW:
        return x.astype(np.float16).astype(np.float32)
    x, overwrite = (x, overwrite) if x.flags.c_contiguous else (x.copy(), True)
    rounded = x if overwrite else np.empty(x.shape, np.float32)
    for part, out in _chunks(x, rounded):
        # Neighbouring fp16 numbers of exponent e are 2^(e-10) apart.
        bits = part.view(np.uint32) & _EXPONENT
        may_overflow = bits.max() >= _HIGHEST
        bits.clip(_LOWEST, _HIGHEST, out=bits)
        bits -= _TEN
        spacing = bits.view(np.float32)
        np.rint(np.divide(part, spacing, out=out), out=out)
        out *= spacing
        if may_overflow:  # Scaling up and down again turns 2^16 and more into infinity.
            out *= _REBIAS
            out /= _REBIAS
    return rounded


def widen_fp16(x: Array) -> Array:
    """float16 `x` as a new float32 array."""
    if x.size <= FEW:
        return x.astype(np.float32)
    wide = np.empty(x.shape, np.float32)
    for part, out in _chunks(np.ascontiguousarray(x), wide):
        bits = out.view(np.int32)
        bits[...] = part.view(np.int16)
        bits <<= 13
        bits &= ~0x70000000  # The copies of the sign that the shift left in the exponent.
        out *= _REBIAS
        if max(out.max(), -out.min()) > 65504:  # Infinities and NaN have become ordinary numbers.
            out[...] = part
    return wide


def _narrow(x: Array) -> Array:
    """float32 `x`, which holds only fp16 numbers, as a new float16 array."""
    half = np.empty(x.shape, np.float16)
    for part, out in _chunks(np.ascontiguousarray(x), half):
        bits = (part * (1 / _REBIAS)).view(np.uint32)
        signs = bits >> 16
        signs &= 0x8000
        bits >>= 13
        bits &= 0x7FFF  # An infinity or a quiet NaN keeps an exponent of all ones.
        bits |= signs
        out.view(np.uint16)[...] = bits
    return half


def _chunks(given: Array, result: Array) -> Iterator[tuple[Array, Array]]:
    """Matching pieces of two contiguous arrays."""
    given, result = given.reshape(-1), result.reshape(-1)
    return ((given[at : at + CHUNK], result[at : at + CHUNK]) for at in range(0, given.size, CHUNK))


def unpack_bits(packed: Array, bits: int, count: int, *, signed: bool = False) -> Array:
    """Unpacks `count` integers of `bits` bits each from bytes, which are filled from their lowest bit."""
    if packed.size != -(-count * bits // 8):
        raise ValueError(f"{packed.size} bytes cannot hold {count} values of {bits} bits")
    if bits == 8:
        return packed
    if bits == 4:  # The commonest width has a quicker way: each byte is spread over a pair.
        pairs = packed.astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        nibbles = pairs.view(np.uint8)[:count]
        if signed:
            nibbles ^= 8
            nibbles -= 8
        return nibbles.view(np.int8) if signed else nibbles
    if bits == 6 and not signed and count % 4 == 0:  # And so has this: three bytes are spread over four.
        words = np.ndarray(count // 4, "<u4", np.append(packed, np.uint8(0)), strides=(3,)).copy()
        for chunk, _ in _chunks(words, words):
            chunk[...] = (chunk & 0xFFF) | ((chunk << 4) & 0x0FFF0000)
            chunk[...] = (chunk & 0x003F003F) | ((chunk << 2) & 0x3F003F00)
        return words.view(np.uint8)
    # `bits` bytes hold eight fields.
    rows = np.pad(packed, (0, -packed.size % bits)).reshape(-1, bits)
    fields = np.empty((len(rows), 8), np.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        fields[:, index] = rows[:, byte] >> shift
        if shift + bits > 8:
            fields[:, index] |= rows[:, byte + 1] << (8 - shift)
    fields <<= 8 - bits
    return (fields.view(np.int8) if signed else fields).reshape(-1)[:count] >> (8 - bits)
