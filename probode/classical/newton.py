"""Newton's iteration for a block of implicit stages, M k_i = f(t + c_i h, y + h Σ_j A_ij k_j).

The simplified iteration shares one Jacobian J between stages and steps. In the real Schur form
A = V T V⁻¹ it splits into systems M - h λ J, one for each real eigenvalue or complex pair.
A fixed step cannot shrink where that fails, so it goes on to `damped_newton`.
Outcomes are errors as the step control reads them: 0, infinity (no convergence) or NaN.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probode.arrays import EPSILON, TINY, Floats, Indices, Record
from probode.classical.stages import Scheme, Step, accumulate, stage_time, step_by
from probode.compilation import compiled, inlined
from probode.field.callback import call_python
from probode.field.evaluation import (
    Field,
    Jacobian,
    apply_mass,
    apply_pattern,
    evaluate,
    evaluate_jacobian,
    factorise_shifted,
)
from probode.linalg import Banded, copy, fill, solve, weighted_norm
from probode.stepping.control import Control
from probode.tolerance import error_scale

NEWTON_STATE = np.dtype(
    [
        ("factored", float),  # the step for which the systems are factorised; 0 if for none
        ("lost_steps", float),  # by keeping that step where a longer one would do
        ("accuracy", float),  # to which adaptive steps are solved, as a share of the tolerance
        ("linearized", np.int64),  # the step at whose start J was taken
        ("own_stages", np.int64),  # the tableau's own stages end here
        ("last_resort", np.int64),  # a Python function that solves `block` and sets `outcome`
        ("block", np.int64),
        ("outcome", float),
        ("slow", bool),  # whether J should be taken anew
    ],
    align=True,
)
SCALE, TOLERANCE, VALUE, SCRATCH, OTHER = range(5)  # rows of `Newton.work`
_ADAPTIVE_ITERATIONS, _FIXED_ITERATIONS = 7, 30
_SLOW_RATE = 1e-3


class Splitting(NamedTuple):
    """The Schur forms of all blocks of S stages, along the diagonals of (S, S) arrays."""

    triangle: Floats
    into: Floats  # V⁻¹
    out_of: Floats  # V
    systems: Indices  # (S,): each stage's index in `real_shifts`, or in `pair_shifts`
    real_shifts: Floats
    pair_shifts: NDArray[np.complex128]
    standstill: Floats  # (S, S): weights on earlier stages that put an implicit stage at y
    forecast: Floats  # (terms, S): Taylor coefficients of a step's dense slope at its end


class Systems(NamedTuple):
    """Matrices with the layout of `shape`, one in each row of `entries` and `pivots`."""

    shape: Banded
    entries: NDArray[Any]
    pivots: Indices


class Newton(NamedTuple):
    state: Record
    splitting: Splitting
    jacobian: Jacobian
    real: Systems
    pairs: Systems
    pair: NDArray[np.complex128]  # (d,)
    points: Floats  # (widest, d): the stage values, as are the next two
    residuals: Floats
    updates: Floats
    work: Floats  # (5, d)


@inlined
def _system(systems: Systems, k: int) -> Banded:
    a = systems.shape
    return Banded(systems.entries[k], a.work, a.place, systems.pivots[k], a.lower, a.upper, a.stride)


@inlined
def solve_block(
    field: Field, control: Control, scheme: Scheme, newton: Newton, step: Step, previous: Floats, first: int
) -> float:
    """Fill the slopes of the block that starts at stage `first`. `previous` are the last step's."""
    state, clock, h = newton.state[0], control.clock[0], step.t_new - step.t
    error_scale(control.tolerance, step.y, step.y, newton.work[TOLERANCE])
    while True:
        if state.slow and state.linearized != clock.steps:
            linearize(field, newton, step.t, step.y)
            state.linearized, state.slow = clock.steps, False
        if not abs(state.factored / h - 1) < 1e-6:
            _factorise(field, newton, h)
        fresh = state.linearized == clock.steps
        guess(scheme, newton, step, previous, first, 0.0 if clock.fixed else clock.last_h)
        outcome = _iterate(field, scheme, newton, step, first, clock.fixed, fresh)
        if outcome == 0 or fresh:
            break
        state.slow = True
    if outcome == 0 or not clock.fixed:
        return outcome
    state.linearized, state.slow, state.block = -1, True, first
    call_python(state.last_resort)  # through Python, so that only those who need it compile it
    return state.outcome


@compiled
def linearize(field: Field, newton: Newton, t: float, y: Floats) -> None:
    evaluate(field, t, y, newton.work[VALUE], True)
    evaluate_jacobian(field, newton.jacobian, t, y, newton.work[VALUE], newton.work[TOLERANCE])
    newton.state[0].factored = 0.0


@inlined
def _factorise(field: Field, newton: Newton, h: float) -> None:
    real, pairs = newton.splitting.real_shifts, newton.splitting.pair_shifts
    for k in range(len(real)):
        factorise_shifted(field.state, newton.jacobian, h * real[k], _system(newton.real, k))
    for k in range(len(pairs)):
        factorise_shifted(field.state, newton.jacobian, h * pairs[k], _system(newton.pairs, k))
    newton.state[0].factored, newton.state[0].lost_steps = h, 0.0


@inlined
def guess(scheme: Scheme, newton: Newton, step: Step, previous: Floats, first: int, last_h: float) -> None:
    """Extrapolate the last step, of size `last_h`; if that is 0, start with all stages at y."""
    forecast, last = newton.splitting.forecast, scheme.block_ends[first]
    for stage in range(first, last):
        slope = step.slopes[stage]
        fill(slope, 0.0)
        if last_h == 0:
            accumulate(slope, 1.0, newton.splitting.standstill[stage], step.slopes, 0, first)
            continue
        x, power = scheme.c[stage] * abs(step.t_new - step.t) / last_h, 1.0
        for k in range(len(forecast)):
            accumulate(slope, power, forecast[k], previous, 0, len(previous))
            power *= x
    place_stages(scheme, newton, step, first)


@inlined
def place_stages(scheme: Scheme, newton: Newton, step: Step, first: int) -> None:
    """Move the stage values to where the slopes put them, and leave the moves in `residuals`."""
    last, new = scheme.block_ends[first], newton.work[SCRATCH]
    for k in range(last - first):
        step_by(new, step, scheme.A[first + k], last)
        for i in range(len(new)):
            newton.residuals[k, i], newton.points[k, i] = new[i] - newton.points[k, i], new[i]


@inlined
def find_residuals(field: Field, scheme: Scheme, newton: Newton, step: Step, first: int) -> None:
    """f - M k at each stage."""
    known = newton.work[SCRATCH]
    for k in range(scheme.block_ends[first] - first):
        evaluate(field, stage_time(step, scheme.c[first + k]), newton.points[k], newton.residuals[k], False)
        apply_mass(newton.jacobian, step.slopes[first + k], known)
        for i in range(len(known)):
            newton.residuals[k, i] -= known[i]


@inlined
def stage_norm(newton: Newton, rows: Floats, count: int) -> float:
    total = 0.0
    for k in range(count):
        total += weighted_norm(rows[k], newton.work[SCALE])
    return total / count


@inlined
def rescale(newton: Newton, y: Floats, count: int, fixed: bool) -> None:
    """Measure moves by the tolerance; on fixed steps, which have none, by the size of the stages."""
    scale, largest = newton.work[SCALE], 0.0
    if not fixed:
        copy(scale, newton.work[TOLERANCE])
        return
    for i in range(len(y)):
        scale[i] = abs(y[i]) + abs(newton.points[0, i]) + abs(newton.points[count - 1, i])
        largest = max(largest, scale[i])
    for i in range(len(y)):
        scale[i] += 1e-6 * largest + TINY


@inlined
def _iterate(
    field: Field, scheme: Scheme, newton: Newton, step: Step, first: int, fixed: bool, fresh: bool
) -> float:
    state, count = newton.state[0], scheme.block_ends[first] - first
    limit, before, rounding = _FIXED_ITERATIONS if fixed else _ADAPTIVE_ITERATIONS, np.inf, 0.0
    for iteration in range(limit):
        find_residuals(field, scheme, newton, step, first)
        _correct(newton, step, first, first + count)
        place_stages(scheme, newton, step, first)
        if iteration == 0:
            rescale(newton, step.y, count, fixed)
            rounding = EPSILON * (1.0 if fixed else 10 * stage_norm(newton, newton.points, count))
        size = stage_norm(newton, newton.residuals, count)
        if not size < np.inf:
            return np.inf if iteration else np.nan
        if iteration > 0:  # one small move proves nothing, since a stale J may have made it small
            rate, wanted = size / before, rounding if fixed else max(rounding, state.accuracy)
            if size <= rounding or size * rate < wanted * (1 - rate):
                state.slow |= iteration > 1 + 2 * fixed and rate > _SLOW_RATE
                return 0.0
            if fixed and not rate < 0.5:  # a tiny move that does not shrink is the noise in f
                return 0.0 if fresh and size < 1e-4 * field.state[0].difference else np.inf
            if not fixed and not size * rate ** (limit - iteration) < wanted * (1 - rate):
                return np.inf
        before = size
    return np.inf


@inlined
def _correct(newton: Newton, step: Step, first: int, last: int) -> None:
    """Add (I ⊗ M - h A ⊗ J)⁻¹ `residuals` to the slopes, by back substitution in the Schur form."""
    splitting, w, h = newton.splitting, newton.updates, step.t_new - step.t
    later, coupling, count = newton.work[SCRATCH], newton.work[OTHER], last - first
    end = count
    while end > 0:
        paired = end > 1 and splitting.triangle[first + end - 1, first + end - 2] != 0
        start = end - 1 - paired
        for k in range(start, end):
            fill(w[k], 0.0)
            accumulate(w[k], 1.0, splitting.into[first + k, first:], newton.residuals, 0, count)
            if end < count:
                fill(later, 0.0)
                accumulate(later, h, splitting.triangle[first + k, first:], w, end, count)
                apply_pattern(newton.jacobian, newton.jacobian.entries, later, coupling)
                for i in range(len(later)):
                    w[k, i] += coupling[i]
        if paired:
            _solve_pair(newton, splitting.systems[first + start], w[start], w[start + 1])
        else:
            solve(_system(newton.real, splitting.systems[first + start]), w[start])
        end = start
    for stage in range(first, last):
        accumulate(step.slopes[stage], 1.0, splitting.out_of[stage, first:], w, 0, count)


@inlined
def _solve_pair(newton: Newton, system: int, real: Floats, imaginary: Floats) -> None:
    for i in range(len(real)):
        newton.pair[i] = complex(real[i], imaginary[i])
    solve(_system(newton.pairs, system), newton.pair)
    for i in range(len(real)):
        real[i], imaginary[i] = newton.pair[i].real, newton.pair[i].imag


@inlined
def damped_error(newton: Newton, step: Step, weights: Floats, out: Floats) -> None:
    """An error estimate, times (M - h λ J)⁻¹ so that it stays bounded in stiff components.

    The tableau's own stages are slopes, and the added ones are values of f.
    """
    h, own, scratch = step.t_new - step.t, newton.state[0].own_stages, newton.work[SCRATCH]
    fill(scratch, 0.0)
    accumulate(scratch, h, weights, step.slopes, 1, own)
    apply_mass(newton.jacobian, scratch, out)
    accumulate(out, h, weights, step.slopes, 0, 1)
    accumulate(out, h, weights, step.slopes, own, len(weights))
    if len(newton.splitting.real_shifts):
        solve(_system(newton.real, 0), out)
    else:
        fill(scratch, 0.0)
        _solve_pair(newton, 0, out, scratch)
