"""The ops of the domain `mil_lower` that make complex values and take them apart."""

from __future__ import annotations

from mil_lower.converters.graph_file import DOMAIN
from mil_lower.converters.onnx_import.registry import imports
from mil_lower.graph import ops
from mil_lower.graph.core import Value


@imports("Complex", domain=DOMAIN)
def make_complex(re: Value, im: Value) -> Value:
    return ops.make_complex(re, im)


@imports("Real", domain=DOMAIN)
def real(z: Value) -> Value:
    return z.real


@imports("Imag", domain=DOMAIN)
def imag(z: Value) -> Value:
    return z.imag


@imports("Conjugate", domain=DOMAIN)
def conjugate(z: Value) -> Value:
    return ops.conjugate(z)


@imports("ComplexNormSq", domain=DOMAIN)
def norm_sq(z: Value) -> Value:
    return ops.norm_sq(z)


@imports("ComplexNormSqBackward", domain=DOMAIN)
def norm_sq_backward(z: Value, g: Value) -> Value:
    return ops.norm_sq_backward(z, g)


@imports("FftButterflyStage", domain=DOMAIN)
def fft_butterfly_stage(
    state: Value, gate: Value, rev: Value, tw_re: Value, tw_im: Value, *, stage: int, n_fft: int
) -> Value:
    return ops.fft_butterfly_stage(state, gate, rev, tw_re, tw_im, stage, n_fft)
