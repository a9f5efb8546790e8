"""Small models in which faults are planted."""

import numpy as np

import mil_lower
from tests.support import noise, parse

X = {"x": noise(4, 48, seed=9)}


def layers(gain=1.0, **changed):
    """With a `gain` of 400 the product in 'gate' overflows fp16, and nothing before it does."""
    weights = {f"w{n}": noise(48, 48, seed=n) / 7 for n in (1, 2, 3)} | {"b": noise(48)}
    weights["w1"] *= np.float32(gain)
    weights["w2"] *= np.float32(gain)
    return parse(
        """(float[4,48] x) => (float[4,48] y) {
        [first] h=MatMul(x,w1)  [second] m=MatMul(x,w2)  [shift] s=Add(m,b)  [gate] p=Mul(h,s)
        [norm] n=LayerNormalization(p,ones)  [squash] t=Tanh(n)  [last] y=MatMul(t,w3)}""",
        ones=np.ones(48, np.float32),
        **weights | changed,
    )


def saved(model, folder, **options):
    return mil_lower.convert(model, folder / "m.mlpackage", force=True, **options).package
