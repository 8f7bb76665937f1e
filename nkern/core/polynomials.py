"""Polynomials, constant term first. Unless they say otherwise they are minimax fits for float32."""

import math

LOG2_E = math.log2(math.e)

EXP2 = (1.0, 0.693146978, 0.24022242, 0.0555073377, 0.00967151753, 0.00132647352)
"""2**f for |f| <= 1/2, to a relative 1e-7."""

EXPM1_REACH = 0.5
EXPM1_OVER_X = (1.0, 0.500000056, 0.166661295, 0.0416649961, 0.00840267369, 0.00140089255)
"""expm1(x) / x for |x| <= EXPM1_REACH, to 1.3e-7."""

LOG2_NORMAL_TAIL = (
    -1.0,
    -1.15110604,
    -0.459198281,
    -0.0525336139,
    0.00712686621,
    -0.000191704342,
    -0.000161293513,
    3.37377507e-05,
    -2.33494372e-06,
)
"""log2(Phi(-a)) for a >= 0: a * Phi(-a) comes out within 2e-8, and as exactly 0 from 14 on."""

ATANH_OVER_X = tuple(1 / (2 * n + 1) for n in range(17))
"""atanh(s) / s in s**2, by Taylor's series, for |s| <= 1/3. It gives log(1 + x) = 2 atanh(x / (2 + x))."""
ATANH_TERMS = 7
"""So many serve float32."""

SIN_OVER_X = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(11))
"""sin(x) / x in x**2, by Taylor's series, for |x| <= pi / 2."""
SIN_TERMS = 7
"""So many serve float32."""
INVERSE_PI_WORDS = (0, 0x517CC1B7, 0x27220A94, 0xFE13ABE8, 0xFA9A6EE0, 0x6DB14ACC, 0x9E21C820, 0xFF28B1D5)
"""1 / pi in base 2**32."""
