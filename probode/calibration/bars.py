"""Error bars from an estimated error: y(t) = m(t) + ξ e(t) + spread(t) x(t).

ξ is one unit normal, and x is the filter's posterior scaled to unit variance. The spread allows
for what the estimate e gets wrong, so it follows the size of e nearby rather than e itself.
"""

import math
from typing import NamedTuple

import numpy as np

from probode.arrays import EPSILON, TINY, Floats
from probode.calibration.path import (
    AVERAGE,
    BUMP,
    CENTRE,
    DEVIATION,
    ELAPSED,
    ERROR,
    HIGHEST,
    LAST_ERROR,
    LAST_LAG,
    LAST_MEAN,
    LAST_REST,
    LAST_SPREAD,
    LOWEST,
    MEAN_SQUARE,
    OVERLOOKED,
    PEAK_SQUARE,
    REACH,
    SLOPE,
    SPREAD,
    STEPS,
    TOTALS,
    Grid,
)
from probode.compilation import compiled, entry_point, vectorised
from probode.curve import locate
from probode.linalg import copy
from probode.tolerance import ATOL, RTOL

_DOUBT = 0.5  # the spread, as a share of the error nearby
_LOST_AT = 0.3  # the error, as a share of the solution's range, of two unrelated trajectories
_LEAP = 10.0  # an error that grows by this factor in one step was never judged by the step control
ERRORS, SPREADS, STDS = range(3)


class Bars(NamedTuple):
    t: Floats
    path: Floats  # (nodes, 4, d), with the rows of `error_equation`

    def __call__(self, times: Floats, derivative: int = 0) -> Floats:
        """ERRORS, SPREADS and STDS of y or y' at `times`, shape (3, len(times), d)."""
        out = np.empty((3, len(times), self.path.shape[2]))
        evaluate_bars(self.t, self.path, derivative, times, out[:STDS], out[STDS])
        return out

    def std(self, times: Floats, derivative: int = 0) -> Floats:
        """The STDS alone, shape (len(times), d)."""
        out, scratch = np.empty((len(times), self.path.shape[2])), np.empty((2, 1, self.path.shape[2]))
        evaluate_bars(self.t, self.path, derivative, times, scratch, out)
        return out


@entry_point
def add_spread(grid: Grid, rest: Floats, linear: bool, fixed: bool, memory: Floats, path: Floats) -> bool:
    """Fill the SPREAD of `path` and remember its end. Say whether the error is a visible part of y."""
    t, states, tolerance = grid.t, grid.states, grid.tolerance
    _extend_range(states, memory, path)
    if linear or (not fixed and _has_escaped(tolerance, memory, path[len(t) - 1, ERROR])):
        _saturate(t, tolerance, memory, path)
    _fill_crossings(t, memory, path)
    visible = _add_floors(t, states, tolerance, memory, path)
    remember(grid, rest, memory, path)
    return visible


@compiled
def remember(grid: Grid, rest: Floats, memory: Floats, path: Floats) -> None:
    """Let the next stretch of the error equation begin where `path` ends."""
    last = len(path) - 1
    memory[TOTALS, LAST_LAG] = grid.lags[last]
    for i in range(len(rest)):
        memory[LAST_MEAN, i], memory[LAST_ERROR, i] = grid.states[last, i], path[last, ERROR, i]
        memory[LAST_REST, i] = rest[i]


@compiled
def _extend_range(states: Floats, memory: Floats, path: Floats) -> None:
    """Update the range of the solution, and count the error's sign changes into REACH."""
    low, high, crossings = memory[LOWEST], memory[HIGHEST], memory[REACH]
    for n in range(len(path)):
        e, before = path[n, ERROR], path[max(n - 1, 0), ERROR]
        for i in range(len(e)):
            low[i], high[i] = min(low[i], states[n, i]), max(high[i], states[n, i])
            crossings[i] = (crossings[i] if n else 0.0) + ((e[i] < 0) != (before[i] < 0))


@compiled
def _bound(tolerance: Floats, memory: Floats, i: int) -> float:
    """About the error of a solution that is lost, but still roams where the true one does."""
    low, high = memory[LOWEST, i], memory[HIGHEST, i]
    return 0.6 * (high - low) + 100 * (tolerance[ATOL, i] + tolerance[RTOL, i] * max(-low, high))


@compiled
def _has_escaped(tolerance: Floats, memory: Floats, e: Floats) -> bool:
    """Whether y - e has left for good, as it may from a lost orbit; with step control, y is the likelier."""
    for i in range(len(e)):  # noqa: SIM110
        if abs(e[i]) > 10 * _bound(tolerance, memory, i):
            return True
    return False


@compiled
def _saturate(t: Floats, tolerance: Floats, memory: Floats, path: Floats) -> None:
    """A linearized error grows without bound, but the real one stays within the solution's range."""
    for n in range(len(path)):
        rate = 2 / abs(t[min(n + 1, len(t) - 1)] - t[max(n - 1, 0)])
        for i in range(path.shape[2]):
            bound = _bound(tolerance, memory, i)
            path[n, BUMP, i] = min(max(path[n, BUMP, i], -bound), bound)
            path[n, ERROR, i] = min(max(path[n, ERROR, i], -bound), bound)
            path[n, SLOPE, i] = min(max(path[n, SLOPE, i], -rate * bound), rate * bound)


@vectorised
def _fill_crossings(t: Floats, memory: Floats, path: Floats) -> None:
    """The mean size of e over five nodes, raised where e has opposite signs before and after."""
    last, reach, average = len(t) - 1, memory[REACH], memory[AVERAGE]
    for i in range(path.shape[2]):
        reach[i], average[i] = abs(t[last] - t[0]) / (6 * (reach[i] + 1)), path[0, ERROR, i]
    for n in range(last + 1):
        h, e, spread = abs(t[n] - t[max(n - 1, 0)]), path[n, ERROR], path[n, SPREAD]
        for i in range(len(e)):
            spread[i] = average[i] = average[i] + h / (h + reach[i]) * (e[i] - average[i])
    copy(average, path[last, ERROR])
    for n in range(last, -1, -1):
        h, e, spread = abs(t[min(n + 1, last)] - t[n]), path[n, ERROR], path[n, SPREAD]
        a, b = path[max(n - 2, 0), ERROR], path[max(n - 1, 0), ERROR]
        c, d = path[min(n + 1, last), ERROR], path[min(n + 2, last), ERROR]
        for i in range(len(e)):
            before, after = spread[i], average[i] + h / (h + reach[i]) * (e[i] - average[i])
            average[i], spread[i] = after, min(abs(before), abs(after)) * ((before < 0) ^ (after < 0))
        for i in range(len(e)):
            nearby = 0.2 * (abs(a[i]) + abs(b[i]) + abs(e[i]) + abs(c[i]) + abs(d[i]))
            spread[i] = _DOUBT * max(nearby, 2 * spread[i])


@vectorised
def _add_floors(t: Floats, states: Floats, tolerance: Floats, memory: Floats, path: Floats) -> bool:
    """Rounding accumulates like a random walk. A lost solution may be anywhere that it usually goes."""
    d, totals, weight = path.shape[2], memory[TOTALS], memory[AVERAGE]
    centre, deviation, norm, visible = memory[CENTRE], memory[DEVIATION], TINY, False
    allowed = first = 0.0
    for i in range(d):
        low, high = memory[LOWEST, i], memory[HIGHEST, i]
        scale = tolerance[ATOL, i] + tolerance[RTOL, i] * max(-low, high) + TINY
        weight[i] = tolerance[RTOL, i] / scale
        norm += ((high - low + scale) * weight[i]) ** 2
        allowed, first = allowed + tolerance[RTOL, i] ** 2, first + (path[0, ERROR, i] * weight[i]) ** 2
        path[0, SPREAD, i] = memory[LAST_SPREAD, i]
    totals[PEAK_SQUARE] = max(totals[PEAK_SQUARE], first)
    for n in range(1, len(t)):
        h, e, spread, square = abs(t[n] - t[n - 1]), path[n, ERROR], path[n, SPREAD], 0.0
        y, motion = states[n], states[n, d:]
        totals[ELAPSED] += h
        totals[STEPS] += 1
        share, rounding = h / totals[ELAPSED], EPSILON * math.sqrt(totals[STEPS])
        for i in range(d):
            square += (e[i] * weight[i]) ** 2
            centre[i] += share * (y[i] - centre[i])
            deviation[i] += share * (abs(y[i] - centre[i]) - deviation[i])
        if square > _LEAP**2 * (totals[PEAK_SQUARE] + allowed):
            totals[OVERLOOKED] = max(totals[OVERLOOKED], h)
        totals[PEAK_SQUARE] = max(totals[PEAK_SQUARE], square)
        visible |= not square < 1e-4 * norm
        totals[MEAN_SQUARE] += (
            share / (share + 0.05) * (min(square / norm, 4 * _LOST_AT**2) - totals[MEAN_SQUARE])
        )
        lost = 1.5 * min(max(3 * totals[MEAN_SQUARE] / _LOST_AT**2 - 0.3, 0.0), 1.0)
        for i in range(d):
            swing = min(abs(motion[i]) * totals[STEPS], 2 * deviation[i])  # counts as y passes zero
            spread[i] = max(spread[i], lost * deviation[i]) + rounding * (abs(y[i]) + swing)
        if not square < np.inf:
            _give_up(y, path[n])
    copy(memory[LAST_SPREAD], path[len(t) - 1, SPREAD])
    return visible


@compiled
def _give_up(y: Floats, node: Floats) -> None:
    """The estimate has overflowed: all that is left to say is that no digit is known."""
    for i in range(node.shape[1]):
        node[ERROR, i], node[SLOPE, i], node[BUMP, i], node[SPREAD, i] = y[i], 0.0, 0.0, abs(y[i])


@entry_point
def evaluate_bars(
    t: Floats, path: Floats, derivative: int, times: Floats, parts: Floats, out: Floats
) -> None:
    """Fill `out` with stds. `parts` takes the ERRORS and SPREADS, of each time or only of the last."""
    n = 0
    for point in range(len(times)):
        n = locate(t, times[point], n)
        h, left, right = t[n + 1] - t[n], path[n], path[n + 1]
        x, ahead = (times[point] - t[n]) / h, path[min(n + 2, len(t) - 1), BUMP]
        row = min(point, parts.shape[1] - 1)
        errors, spreads, stds = parts[ERRORS, row], parts[SPREADS, row], out[point]
        arch = 4 * x * (1 - x)
        rise, bump, leave, arrive = (
            x * x * (3 - 2 * x),
            arch * arch,
            h * x * (1 - x) ** 2,
            h * x * x * (x - 1),
        )
        blend, start = rise, 1.0
        if derivative:
            rise, bump, start = 1.5 * arch / h, 8 * arch * (1 - 2 * x) / h, 0.0
            leave, arrive = (1 - x) * (1 - 3 * x), x * (3 * x - 2)
        for i in range(len(errors)):
            change = rise * (right[ERROR, i] - left[ERROR, i]) + bump * right[BUMP, i]
            errors[i] = start * left[ERROR, i] + change + leave * left[SLOPE, i] + arrive * right[SLOPE, i]
        for i in range(len(errors)):
            bumps = _DOUBT / 3 * (abs(left[BUMP, i]) + abs(right[BUMP, i]) + abs(ahead[i]))
            spreads[i] = left[SPREAD, i] + blend * (right[SPREAD, i] - left[SPREAD, i]) + arch * arch * bumps
        if derivative:
            _spread_of_slope(t, path, n, x, spreads)
        for i in range(len(errors)):
            larger = max(abs(errors[i]), spreads[i])  # squares could overflow
            ratio = min(abs(errors[i]), spreads[i]) / (larger + 1e-307)
            stds[i] = larger * math.sqrt(1 + ratio * ratio)


@compiled
def _spread_of_slope(t: Floats, path: Floats, n: int, x: float, spreads: Floats) -> None:
    """The size of e' around the two ends of step n, blended."""
    for i in range(len(spreads)):
        spreads[i] = 0.0
    for node in range(n - 1, n + 3):
        k = min(max(node, 1), len(t) - 1)
        weight, rate = _DOUBT * (2 - abs(node - n - x)) / 4, 1 / abs(t[k] - t[k - 1])
        for i in range(len(spreads)):
            inside = rate * (abs(path[k, ERROR, i] - path[k - 1, ERROR, i]) + 2 * abs(path[k, BUMP, i]))
            spreads[i] += weight * max(abs(path[k, SLOPE, i]), inside)
