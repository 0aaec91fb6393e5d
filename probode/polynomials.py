"""Any dense output as plain numbers: a Chebyshev series on each step."""

from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from probode.arrays import Floats
from probode.curve import Mean, intervals

_DEGREE = 14  # above that of SciPy's interpolants, so that theirs are kept exactly
_ROUNDING = 1e-14  # smaller terms, relative to a component's size on the step, are noise
_MOST_HALVINGS = 30


class Polynomials(NamedTuple):
    t: Floats  # (n + 1,)
    series: Floats  # (terms, n, d)

    def __call__(self, times: Floats, derivative: int) -> Floats:
        n = intervals(self.t, times)
        h = (self.t[n + 1] - self.t[n])[:, None]
        x = 2 * (times - self.t[n])[:, None] / h - 1
        series = chebyshev.chebder(self.series[:, n], derivative)
        return chebyshev.chebval(x, series, tensor=False) * (2 / h) ** derivative


def tabulate(mean: Mean, t: Floats, exact: bool) -> Polynomials:
    """`mean`, which is smooth between the nodes `t`. Unless it is `exact`ly a polynomial, steps are cut."""
    series = _interpolate(mean, t[:-1], t[1:])
    for _ in range(0 if exact else _MOST_HALVINGS):
        size = abs(series).max(axis=(0, 1))
        rough = np.flatnonzero((abs(series[-2:]) > 1e3 * _ROUNDING * size).any(axis=(0, 2)))
        rough = rough[abs(np.diff(t)[rough]) > 1e-4 * abs(t[rough])]  # or rounded times are the cause
        if len(rough) == 0:
            break
        starts, middles, ends = t[rough], (t[rough] + t[rough + 1]) / 2, t[rough + 1]
        series[:, rough] = _interpolate(mean, starts, middles)
        series = np.insert(series, rough + 1, _interpolate(mean, middles, ends), axis=1)
        t = np.insert(t, rough + 1, middles)
    matters = (abs(series) > _ROUNDING * abs(series).max(axis=0)).any(axis=(1, 2))
    return Polynomials(t, series[: np.flatnonzero(matters).max(initial=0) + 1].copy())


def _interpolate(mean: Mean, starts: Floats, ends: Floats) -> Floats:
    x = chebyshev.chebpts1(_DEGREE + 1)
    times = starts + (1 + x[:, None]) / 2 * (ends - starts)
    values = mean(times.ravel(), 0).reshape(*times.shape, -1)
    series = np.tensordot(np.linalg.inv(chebyshev.chebvander(x, _DEGREE)), values - values[0], 1)
    series[0] += values[0]
    return series
