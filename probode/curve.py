"""Piecewise Hermite curves: the posterior mean of an integrated Wiener process between its nodes."""

import math
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
from numpy.polynomial.legendre import legint, legval, legvander

from probode.arrays import Floats, Indices
from probode.compilation import compiled, entry_point, inlined, span, uint64, vectorised
from probode.linalg import multiply
from probode.vectors import product

_BATCH = 16  # times whose weights are made together


class Mean(Protocol):
    def __call__(self, times: Floats, derivative: int, /) -> Floats:
        """y or y' at `times`, shape (times, d)."""


class Hermite(NamedTuple):
    """The polynomials that match K derivatives, from the 0th on, at both ends of each interval.

    `states[n, k]` is unit^k y⁽ᵏ⁾ / k! with the node's own `units[n]`, a signed step.
    Scaled like this, no time scale overflows.
    """

    t: Floats  # (n,), rising or falling
    units: Floats  # (n,)
    states: Floats  # (n, K, d)

    def __call__(self, times: Floats, derivative: int = 0) -> Floats:
        """Values at `times`, shape (len(times), d)."""
        nodes, terms, d = self.states.shape
        out, work = np.empty((len(times), d)), np.empty((3, _BATCH, 2 * terms))
        basis = hermite_basis(terms, derivative)
        evaluate_curve(
            self.t, self.units, self.states.reshape(nodes, -1), basis, derivative, times, out, work
        )
        return out

    def refined(self, parts: int) -> "Hermite":
        """Nearly the same curve, with each interval cut into `parts`."""
        t = np.append(self.t[:-1, None] + np.diff(self.t)[:, None] * (np.arange(parts) / parts), self.t[-1])
        units = np.append(t[1] - t[0], np.diff(t))
        states = [self(t, k) * units[:, None] ** k / math.factorial(k) for k in range(3)]
        return Hermite(t, units, np.stack(states, axis=1))


@cache
def hermite_basis(terms: int, derivative: int) -> Floats:
    """Column k holds the basis function of left state k (right state k - terms), differentiated.

    Its coefficients belong to x^j (1 - x)^(degree - j), a form that does not cancel.
    """
    degree = 2 * terms - 1
    left = [
        [math.comb(degree - k, j - k) * (j < terms) if j >= k else 0 for j in range(degree + 1)]
        for k in range(terms)
    ]
    basis = np.array(left, float)
    basis = np.vstack([basis, (-1.0) ** np.arange(terms)[:, None] * basis[:, ::-1]])
    for n in range(degree, degree - derivative, -1):
        basis = np.arange(1, n + 1) * basis[:, 1:] - np.arange(n, 0, -1) * basis[:, :-1]
    return np.ascontiguousarray(basis.T)


def hermite_weights(terms: int, derivative: int, x: Floats) -> Floats:
    """The basis functions at fractions `x` of an interval, shape (len(x), 2 terms)."""
    basis = hermite_basis(terms, derivative)
    return (np.vander(x, len(basis), increasing=True) * np.vander(1 - x, len(basis))) @ basis


def lagrange_integrals(nodes: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Entry (i, j) integrates the j-th Lagrange polynomial on `nodes` from 0 to `ends[i]`."""
    lagrange = np.linalg.inv(legvander(2 * nodes - 1, len(nodes) - 1))
    return legval(2 * ends - 1, legint(lagrange, lbnd=-1, scl=0.5)).T


def intervals(t: Floats, times: Floats) -> Indices:
    """The step that holds each of `times`; a node belongs to the step that it ends."""
    direction = np.sign(t[-1] - t[0])
    return np.searchsorted(direction * t[1:-1], direction * times)


@compiled
def locate(t: Floats, time: float, guess: int) -> int:
    """`intervals` for one time, which is likely to lie in interval `guess` or the next."""
    sign = 1.0 if t[-1] >= t[0] else -1.0
    for n in range(guess, min(guess + 2, len(t) - 1)):
        if _holds(t, n, time):
            return n
    low, high = 0, len(t) - 2
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if sign * t[middle + 1] < sign * time else (low, middle)
    return low


@inlined
def _holds(t: Floats, n: int, time: float) -> bool:
    return t[n] < time <= t[n + 1] or t[n] > time >= t[n + 1]


@vectorised
def increments(
    t: Floats, units: Floats, states: Floats, n: int, weights: Floats, scaled: Floats, out: Floats, at: int
) -> None:
    """Apply rows of `hermite_weights` to interval n, with the left value taken as zero.

    `states` has shape (nodes, K d), and `scaled` is scratch like `weights`. The rows go to out.flat[at:].
    """
    rows, terms = len(weights), weights.shape[1] // 2
    d, h = states.shape[1] // terms, t[n + 1] - t[n]
    left, right, left_ratio, right_ratio = 1.0, 1.0, h / units[n], h / units[n + 1]
    for k in range(terms):
        for row in range(rows):
            scaled[row, k] = weights[row, k] * left if k else 0.0
            scaled[row, terms + k] = weights[row, terms + k] * right if k else 0.0
        left, right = left * left_ratio, right * right_ratio
    multiply(out, at, scaled, states, n * terms * d, d)
    for row in range(rows):
        for i in span(0, d):
            out.flat[uint64(at + row * d) + i] += weights[row, terms] * (states[n + 1, i] - states[n, i])


@entry_point
def evaluate_curve(
    t: Floats,
    units: Floats,
    states: Floats,
    basis: Floats,
    derivative: int,
    times: Floats,
    out: Floats,
    work: Floats,
) -> None:
    """`work` is scratch of shape (3, times in a batch, 2 K)."""
    powers, weights, scaled = work[0], work[1], work[2]
    (count, width), d, n, first = basis.shape, out.shape[1], 0, 0
    while first < len(times):
        n = locate(t, times[first], n)
        h, size = t[n + 1] - t[n], 1
        while size < min(len(powers), len(times) - first) and _holds(t, n, times[first + size]):
            size += 1
        factor = h ** -float(derivative) if derivative else 1.0
        for k in range(size):
            _fill_powers((times[first + k] - t[n]) / h, factor, powers[k, :count])
        product(
            (weights, 0, width), (powers, 0, width), (basis, 0, width), (size, count, width), False, width, 0
        )
        increments(t, units, states, n, weights[:size], scaled[:size], out, first * d)
        for point in range(first, first if derivative else first + size):
            for i in range(d):
                out[point, i] = states[n + 1, i] if times[point] == t[n + 1] else out[point, i] + states[n, i]
        first += size


@inlined
def _fill_powers(x: float, factor: float, out: Floats) -> None:
    """out[j] = factor x^j (1 - x)^(degree - j)."""
    rising, falling, last = factor, 1.0, uint64(len(out) - 1)
    for j in span(0, len(out)):
        out[j], rising = rising, rising * x
    for j in span(0, len(out)):
        out[last - j], falling = out[last - j] * falling, falling * (1 - x)
