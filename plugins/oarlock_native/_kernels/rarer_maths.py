"""sin, cos, powers and rounded divisions on vectors, with NumPy's answers for every special case."""

from __future__ import annotations

import math

from oarlock_native._codegen.expressions import BOOL, F32, F64, I64, Expr
from oarlock_native._kernels.maths import exp, polynomial

_ROUNDER = 1.5 * 2**52  # adding this leaves a double's integer part in its low bits
_PIECE_BITS, _PIECES = 27, 8  # a piece times a float is an exact double


def _turns_in_a_radian() -> list[float]:
    """1 / 2π as a sum of pieces, with π from Machin's formula."""
    bits = _PIECE_BITS * _PIECES

    def arctangent_of_inverse(x: int) -> int:
        return sum(
            (-1) ** n * ((1 << 2 * bits) // (x ** (2 * n + 1) * (2 * n + 1))) for n in range(bits // 2)
        )

    whole = (1 << 3 * bits) // (32 * arctangent_of_inverse(5) - 8 * arctangent_of_inverse(239))
    shifts = range(bits - _PIECE_BITS, -1, -_PIECE_BITS)
    return [math.ldexp((whole >> shift) % (1 << _PIECE_BITS), shift - bits) for shift in shifts]


def _fraction(x: Expr) -> Expr:
    """How far a double of at most 51 significant bits is from the nearest integer."""
    return (x.intrinsic("fabs") < 2.0**51).select(x - ((x + _ROUNDER) - _ROUNDER), 0)


def _turns(x: Expr) -> Expr:
    """x / 2π, less whole turns. Only large angles need all the pieces (Payne and Hanek, 1983)."""
    wide, (first, *rest), code = x.convert(F64), _turns_in_a_radian(), x.code
    leading = _fraction(wide * first)
    near, before = wide.fma(math.fsum(rest), leading), code.block
    with code.if_then((x.intrinsic("fabs") > 2.0**20).any().value, likely=False):
        far, inside = sum((_fraction(wide * piece) for piece in rest), leading), code.block
    either = code.phi(near.value.type)
    either.add_incoming(near.value, before)
    either.add_incoming(far.value, inside)
    return x.derive(either)


def _sine_of_turns(turns: Expr) -> Expr:
    halves = turns.fma(2, _ROUNDER)
    angle = (halves - _ROUNDER).fma(-0.5, turns) * math.tau
    angle = (halves.reinterpret(I64) & 1).convert(BOOL).select(-angle, angle)
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
    return (angle * polynomial(angle * angle, series)).convert(F32)


def _nan_unless_finite(x: Expr, result: Expr) -> Expr:
    return (x.intrinsic("fabs") < math.inf).select(result, math.nan)


def sin(x: Expr) -> Expr:
    return _nan_unless_finite(x, x.compare("==", 0).select(x, _sine_of_turns(_turns(x))))


def cos(x: Expr) -> Expr:
    return _nan_unless_finite(x, _sine_of_turns(_turns(x) + 0.25))


def expm1(x: Expr) -> Expr:
    near = x * polynomial(x, [1 / math.factorial(n + 1) for n in range(9)])
    return (x.intrinsic("fabs") < 0.7).select(near, exp(x) - 1)


def floor(x: Expr) -> Expr:
    """Without LLVM's, which calls a library on processors that lack the instruction."""
    size = x.intrinsic("fabs")
    nearest = (size < 2.0**23).select((size + 2.0**23) - 2.0**23, size).intrinsic("copysign", x)
    return (nearest > x).select(nearest - 1, nearest)


def _wide_log(x: Expr) -> Expr:
    """Of a double that is neither negative nor subnormal."""
    bits = x.reinterpret(I64) + (x.like(1).reinterpret(I64) - x.like(math.sqrt(0.5)).reinterpret(I64))
    exponent = ((bits >> 52) + x.like(_ROUNDER).reinterpret(I64)).reinterpret(F64) - (_ROUNDER + 1023)
    fraction = ((bits & (1 << 52) - 1) + x.like(math.sqrt(0.5)).reinterpret(I64)).reinterpret(F64)
    ratio = (fraction - 1) / (fraction + 1)
    result = exponent.fma(
        math.log(2), ratio * polynomial(ratio * ratio, [2 / odd for odd in range(1, 17, 2)])
    )
    return (x > 0).select((x < math.inf).select(result, x), x.compare("==", 0).select(-math.inf, x))


def _wide_exp(x: Expr) -> Expr:
    x = x.max(-200).min(200)  # beyond these a float is 0 or infinite
    rounded = x.fma(1 / math.log(2), _ROUNDER + 1023)
    rest = (rounded - (_ROUNDER + 1023)).fma(-math.log(2), x)
    series = polynomial(rest, [1 / math.factorial(n) for n in range(11)])
    return series * (rounded.reinterpret(I64) << 52).reinterpret(F64)


def power(x: Expr, y: Expr) -> Expr:
    """In doubles, so that a result which a float can hold, such as 10², is exact."""
    size = x.intrinsic("fabs")
    result = _wide_exp(_wide_log(size.convert(F64)) * y.convert(F64)).convert(F32)
    result = (y.compare("==", 0) | (size.compare("==", 1) & y.compare("==", y))).select(1, result)
    is_whole = floor(y).compare("==", y)
    is_odd = is_whole & (floor(y * 0.5) * 2).compare("!=", y)
    result = is_odd.select(result.intrinsic("copysign", x), result)
    is_undefined = (x < 0) & (size < math.inf) & floor(y).compare("!=", y)
    return x.compare("==", 1).select(1, is_undefined.select(math.nan, result))


def _divided(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Of integers, rounded down. Dividing by 0 gives 0; that and -1 are kept from the instruction's trap."""
    is_special = y.compare("==", 0) | y.compare("==", -1)
    divisor = is_special.select(1, y)
    quotient = x.derive(x.code.sdiv(x.value, divisor.value))
    rest = x - quotient * divisor
    is_above = rest.compare("!=", 0) & (rest < 0).compare("!=", y < 0)
    return is_special.select(x * y, is_above.select(quotient - 1, quotient)), is_above.select(rest + y, rest)


def floor_divide(x: Expr, y: Expr) -> Expr:
    return _divided(x, y)[0]


def remainder(x: Expr, y: Expr) -> Expr:
    return _divided(x, y)[1]
