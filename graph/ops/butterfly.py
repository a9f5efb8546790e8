"""One stage of a radix-2 FFT, with gates and twiddles that the caller supplies."""

from __future__ import annotations

import numpy as np

from mil_lower.graph.composite import composite
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.ops.elementwise import where
from mil_lower.graph.ops.shapes import flip, reshape, split
from mil_lower.graph.types import FLOATS


@composite(FLOATS)
def fft_butterfly_stage(
    state: Value, gate: Value, rev: Value, tw_re: Value, tw_im: Value, stage: int, n_fft: int
) -> Value:
    """One stage on interleaved [batch, 2·n_fft]. The other operands hold a number for each of n_fft/2 butterflies.

    With s = 2^stage, butterfly j joins positions p = 2s·⌊j/s⌋ + j mod s and p + s. With t = z[p+s]·twiddle[j] they
    become z[p] + t and z[p] − t, swapped where rev[j] ≥ 0.5. Where gate[j] = 0 both pass unchanged.
    """
    if n_fft < 2 or n_fft & (n_fft - 1):
        raise InvalidError(f"n_fft must be a power of two from 2 up, not {n_fft}")
    if not 0 <= stage < n_fft.bit_length() - 1:
        raise InvalidError(f"stage {stage} is out of range: n_fft {n_fft} has stages 0 to {n_fft.bit_length() - 2}")
    if state.ndim != 2 or state.shape[1] != 2 * n_fft:
        raise InvalidError(f"the state must have shape [batch, {2 * n_fft}]")
    for name, table in {"gate": gate, "rev": rev, "tw_re": tw_re, "tw_im": tw_im}.items():
        if table.size != n_fft // 2:
            raise InvalidError(f"{name} must hold {n_fft // 2} values, not {table.size}")

    # Axes: batch, group, upper or lower end, butterfly in the group, re or im.
    span = 1 << stage
    z = reshape(state, (state.shape[0], -1, 2, span, 2))
    gate, rev, tw_re, tw_im = (reshape(table, (-1, 1, span, 1)) for table in (gate, rev, tw_re, tw_im))
    upper, lower = split(z, 2, axis=2)
    turned = lower * tw_re + flip(lower, -1) * (tw_im * np.array([-1, 1]))
    ends = np.array([1, -1], state.dtype).reshape(2, 1, 1)
    return reshape(where(gate != 0, upper + turned * where(rev >= 0.5, -ends, ends), z), state.shape)
