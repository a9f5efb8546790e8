import numpy as np

from mil_lower import graph as g
from tests.cases import Case
from tests.support import complex_noise, noise

Z, G = complex_noise(3, 16), noise(3, 16, seed=5)

CASES = [
    Case("norm-sq", g.norm_sq, [Z], np.abs(Z) ** 2, flexible=True, most_ops=4),
    Case("norm-sq-backward", g.norm_sq_backward, [Z, G], G * Z, flexible=True, most_ops=3),
    Case("conjugate", g.conjugate, [Z], Z.conj(), flexible=True, most_ops=1),
    Case("conjugate-of-a-flexible-row", g.conjugate, [Z[0]], Z[0].conj(), flexible=True),
    Case("conjugate-of-a-scalar", g.conjugate, [Z[0, 0]], Z[0, 0].conj()),
    Case("parts", lambda z: g.complex(z.imag, z.real), [Z], Z.imag + 1j * Z.real),
    Case("views", lambda x: g.view_as_real(g.view_as_complex(x).conj()), [G], G * np.tile([1, -1], 8)),
]
