"""Exponentials in plain arithmetic, since a loop that calls the C library does not vectorise."""

import math

import numpy as np

from probode.compilation import inlined

_SERIES = tuple(1 / math.factorial(k) for k in range(13, 0, -1))  # of expm1
_ROUNDER = 1.5 * 2.0**52  # adding it rounds to an integer, which lands in the lowest bits
_LOG2_HEAD = float(np.float32(math.log(2)))  # short, so that its multiples are exact
_LOG2_TAIL = -1.904654299957768e-09
_LOWEST, _HIGHEST = -707.0, 710.0  # exp counts as zero below, and overflows above


@inlined
def _parts(x: float) -> tuple[float, float]:
    """2ⁿ⁻¹ and expm1(r), for x = n log 2 + r."""
    x = _HIGHEST if x > _HIGHEST else _LOWEST if x < _LOWEST else x
    rounded = x * (1 / math.log(2)) + _ROUNDER
    n = rounded - _ROUNDER
    r, series = x - n * _LOG2_HEAD - n * _LOG2_TAIL, 0.0
    for coefficient in _SERIES:
        series = (series + coefficient) * r
    return np.int64((np.float64(rounded).view(np.int64) + 1022) << 52).view(np.float64), series


@inlined
def exp(x: float) -> float:
    half, series = _parts(x)
    return 0.0 if x < _LOWEST else half * (2 + 2 * series)


@inlined
def expm1(x: float) -> float:
    half, series = _parts(x)
    return 2 * (half * series + (half - 0.5))


@inlined
def tanh(x: float) -> float:
    e = expm1(40.0 if x > 20 else 2 * x)
    return e / (e + 2)
