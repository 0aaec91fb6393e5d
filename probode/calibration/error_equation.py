"""The error e = m - y of a mean m obeys M e' = M m' - f(t, m - e), which is integrated here.

The right side is small, and m's own truncation error is not made again: a few digits of e cost
a few evaluations on m's own grid. Both rules integrate a defect that peaks mid-step to 3%.
"""

from functools import cache

import numpy as np

from probode.arrays import EPSILON, TINY, Floats
from probode.calibration.lag import add_lag, transfer_to_lag
from probode.calibration.path import (
    BUMP,
    ERROR,
    LAST_ERROR,
    LAST_LAG,
    LAST_MEAN,
    LAST_REST,
    SLOPE,
    TOTALS,
    Grid,
)
from probode.compilation import compiled, entry_point, inlined, vectorised
from probode.curve import hermite_weights, increments, lagrange_integrals
from probode.field.evaluation import (
    Field,
    Jacobian,
    apply_mass,
    evaluate,
    evaluate_jacobian,
    factorise_shifted,
)
from probode.field.sparsity import DENSE_SIZE
from probode.linalg import Banded, copy, fill, solve, weighted_norm
from probode.tolerance import ATOL, RTOL, error_scale

# Rows of the work array. The first 16 hold the stages; it must start out finite.
_SCALE, _POINT, _UPDATE, REST, WORK_ROWS = range(16, 21)
RESOLVED_BELOW = 1.5  # the |h λ| up to which the explicit rule, or a Taylor series, is safe

# The explicit rule is the four-stage method of order four on Lobatto's nodes.
_LOBATTO = np.array([0, 0.5 - 0.1 * 5**0.5, 0.5 + 0.1 * 5**0.5, 1])
_HALF, _WHOLE = lagrange_integrals(_LOBATTO, np.array([0.5, 1.0]))
_EXPLICIT = np.array(
    [
        [_LOBATTO[1], 0, 0, 0],
        [-(5 + 3 * 5**0.5) / 20, (3 + 5**0.5) / 4, 0, 0],
        [(5 * 5**0.5 - 1) / 4, -(5 + 3 * 5**0.5) / 4, (5 - 5**0.5) / 2, 0],
        _WHOLE,
        _HALF - _WHOLE / 2 - np.array([1, 0, 0, -1]) / 8,  # the bump
    ]
)
_STABLE_BELOW = 3.5  # a measured |h λ|; the limit of 2.8 is passed harmlessly in single steps

# The implicit rule is three-stage Radau IIA, solved in the eigenvectors of its matrix.
_RADAU = np.array([0.4 - 0.1 * 6**0.5, 0.4 + 0.1 * 6**0.5, 1])
_INVERSE = np.linalg.inv(lagrange_integrals(_RADAU, _RADAU))
_RATES, _VECTORS = np.linalg.eig(_INVERSE)
_REAL, _COMPLEX = int(np.argmin(abs(_RATES.imag))), int(np.argmax(_RATES.imag))
_REAL_SHIFT, _COMPLEX_SHIFT = float(1 / _RATES[_REAL].real), complex(1 / _RATES[_COMPLEX])
_TO_REAL = np.ascontiguousarray((np.linalg.inv(_VECTORS)[_REAL] * _REAL_SHIFT).real)
_TO_COMPLEX = np.linalg.inv(_VECTORS)[_COMPLEX] * _COMPLEX_SHIFT
_FROM_REAL, _FROM_COMPLEX = _VECTORS[:, _REAL].real.copy(), 2 * _VECTORS[:, _COMPLEX]
_CUBIC = hermite_weights(2, 0, _RADAU[1:2])[0]
_BUMP_HEIGHT = float(16 * (_RADAU[1] * (1 - _RADAU[1])) ** 2)
_LINEAR_FROM = 1e-4  # larger relative errors are propagated by the linearized flow


@cache
def stage_weights(terms: int, implicit: bool, parts: int) -> Floats:
    """For each part of a step, the weights of m and m' at its three later stages: (parts, 6, 2 terms)."""
    x = (np.arange(parts)[:, None] + (_RADAU if implicit else _LOBATTO[1:])).ravel() / parts
    return np.stack([hermite_weights(terms, k, x) for k in (0, 1)], axis=1).reshape(parts, 6, -1)


@entry_point
def integrate_error(
    field: Field,
    jacobian: Jacobian,
    real: Banded,
    pair: Banded,
    grid: Grid,
    memory: Floats,
    path: Floats,
    work: Floats,
) -> bool:
    """Fill `path` (nodes, 4, d) and `grid.lags` from `memory`; say whether the rule was stable.

    The rule is implicit, unless `jacobian` is empty. `work[REST]` is left with what remains of
    the last error after the lag.
    """
    lag, implicit = memory[TOTALS, LAST_LAG], len(jacobian.entries) > 0
    lagging = ((implicit or lag != 0) and not field.state[0].may_pulse) or _is_autonomous(field, grid, work)
    grid.lags[0] = lag if lagging else 0.0
    carried = memory[LAST_REST if grid.lags[0] != 0 else LAST_ERROR]
    for i in range(path.shape[2]):
        jump = grid.states[0, i] - memory[LAST_MEAN, i]  # later steps have informed this node since
        path[0, ERROR, i], path[0, BUMP, i] = carried[i] + jump, 0.0
    factored, last, stable = 0.0, len(grid.t) - 1, True
    for n in range(last + 1):
        if n:
            grid.lags[n] = grid.lags[n - 1]
        if transferred := lagging and n > 0 and (n % 4 == 3 or implicit):
            transfer_to_lag(grid, n, path[n], work[_SCALE], implicit)
        if not implicit:
            _node_slope(field, grid, n, path, work)
            stable &= (
                n == 0 or transferred or _was_stable(grid.t, grid.states, grid.tolerance, n, path[n], work)
            )
            if n < last:
                _explicit_step(field, grid, n, path, work)
        elif n < last:
            factored = _implicit_step(field, jacobian, real, pair, grid, n, path, work, factored)
    copy(work[REST], path[last, ERROR])
    add_lag(grid, path)
    return stable


@inlined
def _is_autonomous(field: Field, grid: Grid, work: Floats) -> bool:
    last, d = len(grid.t) - 1, work.shape[1]
    for probe in range(4):
        evaluate(field, grid.t[last * probe // 3], grid.states[last // 2, :d], work[min(probe, 1)], False)
        for i in range(d if probe else 0):
            if work[0, i] != work[1, i]:
                return False
    return True


@inlined
def _stages(grid: Grid, n: int, part: int, work: Floats) -> None:
    """m and m' at the three later stages of a part of step n, in turn in the first six rows of `work`."""
    d, inner = work.shape[1], 2 if part + 1 == len(grid.weights) else 3
    weights, scratch = grid.weights[part, : 2 * inner], grid.scratch[: 2 * inner]
    increments(grid.t, grid.units, grid.states, n, weights, scratch, work, 0)
    start, end, rate = grid.states[n], grid.states[n + 1], 1 / (grid.t[n + 1] - grid.t[n])
    for stage in range(inner):
        mean, slope = work[2 * stage], work[2 * stage + 1]
        for i in range(d):
            mean[i] += start[i]
            slope[i] *= rate
    if inner == 2:
        _read_node(end, grid.units[n + 1], work[4], work[5])


@inlined
def _read_node(state: Floats, unit: float, mean: Floats, slope: Floats) -> None:
    rate, scaled = 1 / unit, state[len(mean) :]
    for i in range(len(mean)):
        mean[i], slope[i] = state[i], rate * scaled[i]


@inlined
def _error_slope(field: Field, t: float, work: Floats, stage: int, e: Floats, out: Floats) -> None:
    """out = m' - f(m - e) at a stage. Where m - e is outside the domain of f, m serves."""
    mean, slope, point = work[2 * stage], work[2 * stage + 1], work[_POINT]
    for share in (1.0, 0.0):
        for i in range(len(out)):
            point[i] = mean[i] - share * e[i]
        evaluate(field, t, point, out, False)
        finite = True
        for i in range(len(out)):
            out[i] = slope[i] - out[i]
            finite &= abs(out[i]) < np.inf
        if finite:
            return
    fill(out, 0.0)


@inlined
def _node_slope(field: Field, grid: Grid, n: int, path: Floats, work: Floats) -> None:
    _read_node(grid.states[n], grid.units[n], work[4], work[5])
    _error_slope(field, grid.t[n] + grid.lags[n], work, 2, path[n, ERROR], path[n, SLOPE])


@vectorised
def _was_stable(t: Floats, states: Floats, tolerance: Floats, n: int, node: Floats, work: Floats) -> bool:
    """The last stage and the node are two points at one time, so their slopes show the fastest rate."""
    h, e, slope, state = abs(t[n] - t[n - 1]), node[ERROR], node[SLOPE], states[n]
    rise, run, whole = 0.0, 0.0, 0.0
    for i in range(len(e)):
        size = abs(state[i]) + abs(states[n - 1, i])
        weight = 1 / (tolerance[ATOL, i] + tolerance[RTOL, i] * size + TINY)
        rise += weight * abs(slope[i] - work[9, i])
        run += weight * (abs(e[i] - work[_UPDATE, i]) + 100 * EPSILON * size)
        whole += weight * abs(e[i])
    return h * rise <= max(_STABLE_BELOW * run, whole)  # weights can inflate the rate


@inlined
def _explicit_step(field: Field, grid: Grid, n: int, path: Floats, work: Floats) -> None:
    d, parts, slopes, stage_error = path.shape[2], len(grid.weights), work[6:10], work[_UPDATE]
    h, e = (grid.t[n + 1] - grid.t[n]) / parts, path[n, ERROR]
    k1, k2, k3, k4 = path[n, SLOPE], slopes[1], slopes[2], slopes[3]
    for part in range(parts):
        t = grid.t[n] + grid.lags[n] + part * h
        if part:
            e, k1 = path[n + 1, ERROR], slopes[0]
            _error_slope(field, t, work, 2, e, k1)
        _stages(grid, n, part, work)
        for stage in range(3):
            a1, a2, a3 = h * _EXPLICIT[stage, 0], h * _EXPLICIT[stage, 1], h * _EXPLICIT[stage, 2]
            for i in range(d):
                stage_error[i] = e[i] + a1 * k1[i] + a2 * k2[i] + a3 * k3[i]
            _error_slope(field, t + _LOBATTO[stage + 1] * h, work, stage, stage_error, slopes[stage + 1])
        new, bump, b, c = path[n + 1, ERROR], path[n + 1, BUMP], _EXPLICIT[3], _EXPLICIT[4]
        for i in range(d):
            bump[i] = h * (c[0] * k1[i] + c[1] * k2[i] + c[2] * k3[i] + c[3] * k4[i])
        for i in range(d):
            new[i] = e[i] + h * (b[0] * (k1[i] + k4[i]) + b[1] * (k2[i] + k3[i]))


@inlined
def _implicit_step(
    field: Field,
    jacobian: Jacobian,
    real: Banded,
    pair: Banded,
    grid: Grid,
    n: int,
    path: Floats,
    work: Floats,
    factored: float,
) -> float:
    """Step from node n. Takes and returns the step size of the LU factors, or 0 if they are stale."""
    d, t, h, e = path.shape[2], grid.t[n] + grid.lags[n], grid.t[n + 1] - grid.t[n], path[n, ERROR]
    values, changes, residuals = work[6:9], work[10:13], work[13:16]
    scale, point, update = work[_SCALE], work[_POINT], work[_UPDATE]
    _stages(grid, n, 0, work)
    error_scale(grid.tolerance, grid.states[n], work[4], scale)
    for stage in (0, 2, 1):
        evaluate(field, t + _RADAU[stage] * h, work[2 * stage], values[stage], stage == 1)
        fill(changes[stage], 0.0)
    if d <= DENSE_SIZE or not abs(factored / h - 1) < 0.3:
        evaluate_jacobian(field, jacobian, t + _RADAU[1] * h, work[2], values[1], scale)
        factorise_shifted(field.state, jacobian, h * _REAL_SHIFT, real)
        factorise_shifted(field.state, jacobian, h * _COMPLEX_SHIFT, pair)
        factored = h
    last = np.inf
    for iteration in range(8):
        for stage in range(3):
            for i in range(d):
                update[i] = e[i] + changes[stage, i]
            _flow(field, grid.tolerance, t + _RADAU[stage] * h, work[2 * stage], values[stage], update, point)
            row, slope = _INVERSE[stage], work[2 * stage + 1]
            for i in range(d):
                point[i] = h * slope[i] - (
                    row[0] * changes[0, i] + row[1] * changes[1, i] + row[2] * changes[2, i]
                )
            apply_mass(jacobian, point, residuals[stage])
            for i in range(d):
                residuals[stage, i] -= h * update[i]
        size = _solve_stages(real, pair, residuals, scale)
        if not size < 2 * last:
            break
        for i in range(d):
            for stage in range(3):
                changes[stage, i] += residuals[stage, i]
            update[i] = abs(e[i]) + abs(changes[1, i]) + 1e4 * EPSILON * abs(work[2, i])
        if size * min(1.0, size / last if iteration else 1.0) < 1e-3 * weighted_norm(update, scale):
            break
        last, factored = size, factored if iteration < 2 else 0.0
    _record_stages(h, changes, path[n], path[n + 1], n == 0)
    return factored


@compiled
def _flow(
    field: Field, tolerance: Floats, t: float, mean: Floats, value: Floats, e: Floats, point: Floats
) -> None:
    """Replace e by f(m - e), or by its linearization if e is large.

    A stiff solution that is shifted in time crosses its fronts outside of m's small steps there.
    """
    size = _LINEAR_FROM
    for i in range(len(e)):
        part, whole = (
            abs(e[i]) * tolerance[RTOL, i],
            abs(mean[i]) * tolerance[RTOL, i] + tolerance[ATOL, i] + TINY,
        )
        if part > size * whole:
            size = part / whole
    share = _LINEAR_FROM / size
    for i in range(len(e)):
        point[i] = mean[i] - share * e[i]
    evaluate(field, t, point, e, False)
    for i in range(len(e)):
        e[i] = value[i] + (e[i] - value[i]) / share if abs(e[i]) < np.inf else value[i]


@compiled
def _solve_stages(real: Banded, pair: Banded, residuals: Floats, scale: Floats) -> float:
    """Turn the stages' residuals into Newton's update, and return its norm."""
    both = pair.entries[len(pair.entries) - len(scale) :]  # a spare row
    for i in range(len(scale)):
        a, b, c = residuals[0, i], residuals[1, i], residuals[2, i]
        both[i] = _TO_COMPLEX[0] * a + _TO_COMPLEX[1] * b + _TO_COMPLEX[2] * c
        residuals[0, i] = _TO_REAL[0] * a + _TO_REAL[1] * b + _TO_REAL[2] * c
    solve(real, residuals[0])
    solve(pair, both)
    for i in range(len(scale)):
        single = residuals[0, i]
        for stage in range(3):
            residuals[stage, i] = _FROM_REAL[stage] * single + (_FROM_COMPLEX[stage] * both[i]).real
    return weighted_norm(residuals[1], scale) + weighted_norm(residuals[2], scale)


@compiled
def _record_stages(h: float, changes: Floats, before: Floats, after: Floats, first: bool) -> None:
    copy(after[ERROR], before[ERROR])
    row = _INVERSE[2]
    for i in range(changes.shape[1]):
        if first:
            before[SLOPE, i] = changes[0, i] / (_RADAU[0] * h)
        rise = row[0] * changes[0, i] + row[1] * changes[1, i] + row[2] * changes[2, i]
        cubic = _CUBIC[1] * h * before[SLOPE, i] + _CUBIC[2] * changes[2, i] + _CUBIC[3] * rise
        after[ERROR, i] = min(max(after[ERROR, i] + changes[2, i], -1e290), 1e290)
        after[SLOPE, i], after[BUMP, i] = rise / h, (changes[1, i] - cubic) / _BUMP_HEIGHT
