"""exp, log, tanh and erf on float32 vectors, to within a few units in the last place."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from oarlock_native._codegen.expressions import F32, I32, Expr

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
ROUNDER = 1.5 * 2**23  # adding this leaves a float's integer part in its low bits
SMALLEST_NORMAL = 2.0**-126
_EXP = (1.0, 0.999999707, 0.499991495, 0.166676362, 0.04189793, 0.00829031473)  # to 1e-7, within ±ln(2) / 2
_ERF_IS_ONE = 3.92  # from here on, once it is rounded
_ERF_ABOVE = (1.12837915, 0.19040741, 0.0527488523, 0.00376565886, 0.000284883913, 2.05008306e-06)
_ERF_BELOW = (1.0, 0.502076914, 0.114109506, 0.0149692999, 0.00116254615, 3.80917338e-05)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Lowest power first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.fma(x, coefficient)
    return total


def exp(x: Expr) -> Expr:
    """e^x = 2^n * e^r, where n is the whole number that leaves |r| <= ln(2) / 2."""
    x = x.max(-105).min(89)  # beyond these it is 0 or infinity; NaN passes through
    rounded = x.fma(1 / math.log(2), ROUNDER)
    whole = rounded - ROUNDER
    rest = whole.fma(-_LN2_LOW, whole.fma(-_LN2_HIGH, x))
    result = polynomial(rest, [1 / math.factorial(power) for power in range(8)])
    # 2^n in two factors, since n itself may be outside the range of a float's exponent.
    biased = rounded.reinterpret(I32) - x.like(ROUNDER).reinterpret(I32) + 2 * 127
    half = biased >> 1
    return result * (half << 23).reinterpret(F32) * ((biased - half) << 23).reinterpret(F32)


def exp_of_negative(x: Expr) -> Expr:
    """Cheaper than `exp`, for a softmax: x is at most 0, and what would be subnormal becomes 0."""
    x = x.max(-88)
    rounded = x.fma(1 / math.log(2), ROUNDER + 127)  # which leaves the bits of 2^n's exponent
    rest = (rounded - (ROUNDER + 127)).fma(-math.log(2), x)
    return polynomial(rest, _EXP) * (rounded.reinterpret(I32) << 23).reinterpret(F32)


def log(x: Expr) -> Expr:
    """ln(2^n * f) = n ln 2 + 2 atanh((f - 1) / (f + 1)), with f between 1/√2 and √2."""
    subnormal = x < SMALLEST_NORMAL
    bits = subnormal.select(x * 2.0**24, x).reinterpret(I32)
    fraction = (bits & 0x7FFFFF | 127 << 23).reinterpret(F32)
    large = fraction > math.sqrt(2)
    fraction = large.select(fraction * 0.5, fraction)
    exponent = ((bits >> 23) - 127 + large.convert(I32) - subnormal.convert(I32) * 24).convert(F32)
    ratio = (fraction - 1) / (fraction + 1)
    series = ratio * polynomial(ratio * ratio, [2 / odd for odd in (1, 3, 5, 7, 9)])
    result = exponent.fma(_LN2_HIGH, exponent.fma(_LN2_LOW, series))
    outside = x.compare("==", 0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, outside)


def tanh(x: Expr) -> Expr:
    """1 - 2 / (e^2x + 1), and Taylor's series near zero, where that would cancel."""
    size = x.intrinsic("fabs")
    far = (x.like(1) - x.like(2) / (exp(size + size) + 1)).intrinsic("copysign", x)
    near = x * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    return (size < 0.35).select(near, far)


def log1p(x: Expr) -> Expr:
    """The logarithm of the rounded sum, scaled by how much of x that sum kept."""
    total = x + 1
    scaled = (total < 2).select(log(total) * (x / (total - 1)), log(total))
    return total.compare("==", 1).select(x, scaled)


def erf(x: Expr) -> Expr:
    """x * P(x²) / Q(x²), fitted for the least greatest relative error."""
    size, square = x.intrinsic("fabs"), x * x
    ratio = size * polynomial(square, _ERF_ABOVE) / polynomial(square, _ERF_BELOW)
    return (size >= _ERF_IS_ONE).select(1, ratio.min(1)).intrinsic("copysign", x)


def maximum(x: Expr, y: Expr) -> Expr:
    """NaN if either is, as in NumPy."""
    return ((x > y) | x.compare("!=", x)).select(x, y)


def minimum(x: Expr, y: Expr) -> Expr:
    return ((x < y) | x.compare("!=", x)).select(x, y)


def folded(x: Expr, combine: Callable[[Expr, Expr], Expr], lanes: int = 1) -> Expr:
    """Its halves combined, again and again, until it has so many lanes."""
    while (half := x.value.type.count // 2) >= lanes:
        x = combine(x.shuffle(range(half)), x.shuffle(range(half, 2 * half)))
    return x
