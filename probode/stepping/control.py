"""Step-size control in compiled code. A method's loop reads

while clock.status == RUNNING:
    t_new = propose(control)
    ...                                    # try the step, and estimate its error
    if judge(control, t_new, error):
        watch(control, events, y_new)
"""

import math
from typing import NamedTuple

import numpy as np

from probode.arrays import EPSILON, TINY, Floats, Record
from probode.compilation import compiled, inlined
from probode.field.evaluation import Field, evaluate

RUNNING, FULL, REACHED, EVENT, JUMP, SWITCH = range(6)
TOO_SMALL, NOT_FINITE, NOT_CONVERGED, OUT_OF_STEPS = range(6, 10)  # failures
VALUE, NEW_VALUE, DIRECTION, REMAINING = range(4)

CLOCK = np.dtype(
    [
        ("t", float),
        ("stop", float),
        ("direction", float),
        ("h", float),  # the size to try next; 0 before a method has chosen its first
        ("max_step", float),
        ("origin", float),  # fixed steps end at origin + k spacing, or at grid[k]
        ("spacing", float),
        ("ramp", float),  # the size of the next of the small steps that lead up to fixed ones; 0 for none
        ("exponent", float),  # the error estimate grows like h to this power
        ("growth", float),  # the largest factor from one step to the next
        ("last_h", float),
        ("last_error", float),
        ("usual_error", float),  # like `last_error`, but slow to fall
        ("fall", float),  # the logarithm of how far recent steps have shrunk for their errors
        ("barrier", float),  # a suspected jump in f lies before this time
        ("calm_until", np.int64),  # look for no jumps before this many steps
        ("cursor", np.int64),
        ("steps", np.int64),
        ("rejections", np.int64),
        ("budget", np.int64),
        ("status", np.int64),
        ("fixed", bool),
        ("hunting", bool),
        ("rejected", bool),
    ],
    align=True,
)

TARGET = 0.3  # the error that steps aim at, as a share of the tolerance
_SURPRISE = 20.0  # an error this many times the expected one suggests a jump or kink
_RAMP = 1.25  # gentle, since high orders overshoot when steps outgrow an oscillation
_COLLAPSE = 2.5  # steps that shrink this fast unsettle a high order further; a restart ends that
_CROSSING = 1e-4  # the error allowed on a jump, which no estimate can judge well


class Control(NamedTuple):
    clock: Record
    tolerance: Floats  # (2, d): RTOL, ATOL
    grid: Floats
    watched: Floats  # (4, events): VALUE, NEW_VALUE, DIRECTION, and crossings REMAINING until a stop


@inlined
def propose(control: Control) -> float:
    """Where the next step should end."""
    c = control.clock[0]
    remaining = abs(c.stop - c.t)
    if c.fixed:
        while True:
            t_new = control.grid[c.cursor] if c.spacing == 0 else c.origin + c.cursor * c.spacing
            slack = 1e-9 * abs(c.spacing) + 4 * EPSILON * abs(t_new) * (c.spacing != 0)
            if c.direction * (t_new - c.t) > slack:
                t_new = c.stop if c.direction * (c.stop - t_new) <= slack else t_new
                if 0 < c.ramp < abs(t_new - c.t):
                    return c.t + (t_new - c.t) / -(-abs(t_new - c.t) / c.ramp // 1.0)  # equal parts
                return t_new
            c.cursor += 1
    h = max(min(c.h, c.max_step, 1e300), 2 * EPSILON * abs(c.t))
    if h >= remaining:
        return c.stop
    if c.hunting and h >= abs(c.barrier - c.t):
        return c.barrier
    if 2 * h > remaining and c.last_h > 0:
        h = remaining / 2  # leave no sliver
    t_new = c.t + c.direction * h
    return t_new - c.direction * EPSILON * abs(t_new) if abs(t_new - c.t) > c.max_step else t_new


@inlined
def judge(control: Control, t_new: float, error: float) -> bool:
    """Accept or reject a step with `error` tolerances of error, and choose the next size.

    NaN stands for a value that is not finite, infinity for an iteration that did not converge.
    A surprising error starts a bisection, which ends with a tiny step across the jump.
    """
    c = control.clock[0]
    h = abs(t_new - c.t)
    smallest = h <= 4 * EPSILON * abs(c.t) or h < TINY
    ratio = h / c.last_h if c.last_h > 0 else 1.0
    expected = c.usual_error * (ratio**c.exponent if ratio > 1 else ratio * ratio)
    surprise = _SURPRISE * expected < error < np.inf and c.steps >= c.calm_until
    if c.fixed:
        accepted = error < np.inf
    elif c.hunting and surprise:
        accepted = error <= _CROSSING or (smallest and c.last_error < _CROSSING)
    else:
        accepted = error <= 1
    if not accepted:
        c.rejections += 1
        c.rejected, c.barrier = True, t_new
        c.hunting = c.hunting or surprise
        shrink = (TARGET / error) ** (1 / c.exponent) if error < np.inf else 0.25
        c.h = h * (0.5 if c.hunting else max(0.2, shrink))
        if c.fixed or smallest:
            c.status = TOO_SMALL if error < np.inf else NOT_CONVERGED if error == np.inf else NOT_FINITE
        return False
    error = max(error, 1e-30)
    c.h = h * min(_growth(c, ratio, error), 1.0 if c.rejected else c.growth)
    if c.hunting and t_new != c.barrier:
        c.h = abs(c.barrier - t_new)
    elif c.hunting:
        c.hunting, c.status = False, JUMP if surprise else RUNNING
    c.fall = 0.8 * c.fall - math.log(ratio) if error > 0.01 and ratio < 0.7 else 0.0
    if c.fall > _COLLAPSE and c.steps >= c.calm_until and not c.fixed:
        c.status, c.fall = JUMP, 0.0
    c.t, c.last_h, c.rejected = t_new, h, False
    c.last_error, c.usual_error = error, max(error, min(0.5 * expected, 1.0))
    c.steps += 1
    c.ramp = _RAMP * c.ramp if c.ramp < 4 * h else 0.0
    if t_new == c.stop:
        c.status = REACHED
    elif c.steps >= c.budget:
        c.status = OUT_OF_STEPS
    return True


@compiled
def _growth(clock: Record, ratio: float, error: float) -> float:
    """A proportional-integral rule. A dip in the error, as at a zero of its leading term, is ignored."""
    level = max(error, 0.5 * clock.last_error)
    trend = min(max(clock.last_error / error, 0.1), 1.0)
    return (TARGET / level * math.sqrt(trend)) ** (0.7 / clock.exponent)


@inlined
def watch(control: Control, events: Field, y: Floats) -> None:
    """Pause at a sign change that would end the solve. The driver finds the events themselves."""
    watched, c = control.watched, control.clock[0]
    if watched.shape[1] == 0:
        return
    evaluate(events, c.t, y, watched[NEW_VALUE], False)
    for k in range(watched.shape[1]):
        before, after = watched[VALUE, k], watched[NEW_VALUE, k]
        watched[VALUE, k] = after
        if (before < 0 <= after and watched[DIRECTION, k] >= 0) or (
            before > 0 >= after and watched[DIRECTION, k] <= 0
        ):
            watched[REMAINING, k] -= 1
            if watched[REMAINING, k] <= 0 and c.status == RUNNING:
                c.status = EVENT
