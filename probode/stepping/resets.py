"""Functions that set the state anew, at a stop or an event."""

from typing import Any

import numpy as np

from probode.arrays import Floats
from probode.field.recorder import Untraceable
from probode.field.tracing import trace
from probode.inputs import InitialValueProblem, check_state
from probode.stepping.events import Events


def opaque_resets(problem: InitialValueProblem, events: Events | None) -> dict[Any, str]:
    """The resets that cannot be traced, and so may have side effects, each with the reason."""
    reasons = {}
    for reset in {reset for _, reset in problem.stops}.union(events.resets if events else ()) - {None}:
        try:
            trace(problem.layout.call, reset, problem.args, len(problem.y0))
        except Untraceable as refusal:
            reasons[reset] = str(refusal)
    return reasons


def apply_reset(problem: InitialValueProblem, reset: Any, t: float, y: Floats) -> Floats:
    if (result := problem.layout.call(reset, problem.args, t, y.copy())) is None:
        raise TypeError("`reset` returned None; it must return the state to go on from")
    state = problem.layout.to_solver(check_state(np.ravel(result), "reset(t, y)"))
    if state.shape != y.shape or state.dtype != float:
        raise ValueError("`reset` must return a state of the shape and kind of `y0`")
    return state


def error_after_reset(
    problem: InitialValueProblem,
    reset: Any,
    t: float,
    delay: float,
    before: Floats,
    after: Floats,
    error: Floats,
) -> Floats:
    """The true solution, estimated as `before` less `error`, takes the reset `delay` later.

    `reset` is None if a second call would repeat its side effects. It is then taken for a shift.
    """
    moves = delay != 0 and problem.mass is None
    old, new = (delay * problem.field(t, y) if moves else 0.0 for y in (before, after))
    if reset is None:
        return error + new - old
    if not (moves or error.any()):
        return error
    return after + new - apply_reset(problem, reset, t + delay * moves, before - error + old)
