import numpy as np

from mil_lower.graph.ops import bitwise
from tests.cases import Case
from tests.support import i32

A, B = i32(12, -7, 2**31 - 1, -(2**31), 0), i32(10, 5, -2, -1, 9)

CASES = [
    Case("bitwise-and", bitwise.bitwise_and, [A, B], np.bitwise_and, flexible=True),
    Case("bitwise-or", bitwise.bitwise_or, [A, B], np.bitwise_or),
    Case("bitwise-xor", bitwise.bitwise_xor, [A, B], np.bitwise_xor),
    Case("bitwise-not", bitwise.bitwise_not, [A], np.invert, most_ops=1),
    Case("low-mask", lambda x: bitwise.bitwise_and(x, 255), [A], A & 255, most_ops=3),
    Case("all-but-the-sign", lambda x: bitwise.bitwise_and(x, 2**31 - 1), [A], A & 2**31 - 1),
    Case("bit-field", lambda x: bitwise.bit_field(x, 2, 3), [A], A >> 2 & 7),
    Case("left-shift", bitwise.left_shift, [i32(3, -3, 1, 1, 1), i32(4, 1, 31, 32, -1)], i32(48, -6, -(2**31), 0, 0)),
    Case("right-shift", bitwise.right_shift, [A, i32(2, 1, 30, 31, 40)], i32(3, -4, 1, -1, 0)),
]
