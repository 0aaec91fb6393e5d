"""The compiled loop over Runge-Kutta steps. Without a `Newton`, none of its code is compiled."""

from typing import NamedTuple

import numpy as np

from probode.arrays import Floats, Record
from probode.classical.newton import Newton, damped_error, solve_block
from probode.classical.stages import Scheme, Step, accumulate, stage_time, step_by
from probode.compilation import entry_point, inlined
from probode.field.callback import call_python
from probode.field.evaluation import Field, apply_mass, evaluate
from probode.linalg import copy, fill, weighted_norm
from probode.stepping.control import FULL, RUNNING, Control, judge, propose, watch
from probode.tolerance import error_scale

WINDOW_STATE = np.dtype(
    [
        ("count", np.int64),
        ("attempt", np.int64),  # a Python function that tries the step in place of the tableau
        ("error", float),  # its verdict
    ]
)
_POINT, _SCALE = range(2)
_COSTLY_BAND = 12  # from this bandwidth on, steps keep their size to keep their factorisation
_BAND_COST = 0.01  # in steps, for each diagonal; on the low side, since growth is proposed cautiously


class Window(NamedTuple):
    """Room for N steps. Step n leads to node n, and node 0 is the end of the last window."""

    state: Record
    t: Floats  # (N + 1,)
    y: Floats  # (N + 1, d)
    slopes: Floats  # (N + 1, S, d)
    work: Floats  # (2, d)
    kept: Floats  # (N + 1,), or empty: after step n, y becomes kept[n] y + kicks[n]
    kicks: Floats  # (N + 1, d)


@entry_point
def advance(
    field: Field, control: Control, events: Field, scheme: Scheme, window: Window, newton: Newton | None
) -> None:
    clock, state = control.clock[0], window.state[0]
    begun = False
    while clock.status == RUNNING:
        n = state.count
        if not begun:
            _first_slope(field, scheme, window, newton, n, clock.last_h == 0 or len(window.kept) > 0)
        window.t[n + 1] = t_new = propose(control)
        if state.attempt:
            call_python(state.attempt)
        else:
            state.error = _attempt(field, control, scheme, window, newton, n)
        begun = not judge(control, t_new, state.error)
        if begun:
            continue
        state.count, y = n + 1, window.y[n + 1]
        if len(window.kept):
            for i in range(len(y)):
                y[i] = window.kept[n + 1] * y[i] + window.kicks[n + 1, i]
        _hold_size(clock, newton)
        watch(control, events, y)
        if n + 2 == len(window.t) and clock.status == RUNNING:
            clock.status = FULL


@inlined
def _first_slope(
    field: Field, scheme: Scheme, window: Window, newton: Newton | None, n: int, anew: bool
) -> None:
    slope, last = window.slopes[n + 1, 0], window.slopes[n, scheme.end]
    if anew:
        evaluate(field, window.t[n], window.y[n], slope, False)
        return
    if newton is not None:  # noqa: SIM102 (Numba prunes only this form)
        if scheme.end < newton.state[0].own_stages:
            apply_mass(newton.jacobian, last, slope)
            return
    copy(slope, last)


@inlined
def _attempt(
    field: Field, control: Control, scheme: Scheme, window: Window, newton: Newton | None, n: int
) -> float:
    """Fill step n + 1 of the window, and return its error in tolerances."""
    step = Step(window.t[n], window.t[n + 1], window.y[n], window.slopes[n + 1])
    point, scale, y_new = window.work[_POINT], window.work[_SCALE], window.y[n + 1]
    stage = 1
    while stage < len(scheme.b):
        if scheme.block_ends[stage] == stage + 1 and scheme.A[stage, stage] == 0:
            step_by(point, step, scheme.A[stage], stage)
            evaluate(field, stage_time(step, scheme.c[stage]), point, step.slopes[stage], False)
        elif newton is not None:
            outcome = solve_block(field, control, scheme, newton, step, window.slopes[n], stage)
            if outcome != 0:
                return outcome
        stage = scheme.block_ends[stage]
    step_by(y_new, step, scheme.b, stage)
    error = 0.0
    for i in range(len(y_new)):
        error += 0.0 * y_new[i]  # NaN unless y is finite
    error_scale(control.tolerance, step.y, y_new, scale)
    for weights in scheme.errors:
        if newton is None:
            fill(point, 0.0)
            accumulate(point, step.t_new - step.t, weights, step.slopes, 0, stage)
        else:
            damped_error(newton, step, weights, point)
        size = weighted_norm(point, scale)
        error = np.maximum(error, size + 0.0 * size)
    return error


@inlined
def _hold_size(clock: Record, newton: Newton | None) -> None:
    """Keep a step's size, and so its factorisation, until the steps lost by that have paid for a new one."""
    if newton is not None:
        state, band, growth = newton.state[0], newton.real.shape.lower, clock.h / clock.last_h
        state.lost_steps += max(1 - 1 / growth, 0.0)
        if band >= _COSTLY_BAND and not state.slow and growth > 0.9 and state.lost_steps < band * _BAND_COST:
            clock.h = clock.last_h
