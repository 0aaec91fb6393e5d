"""Where a solve stands: the clock that the compiled loop and the driver share."""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from probode.arrays import Floats, Record, fields_of, record
from probode.compilation import compiled
from probode.field.evaluation import FIELD_STATE, Field
from probode.inputs import InitialValueProblem
from probode.stepping import control
from probode.stepping.control import Control
from probode.stepping.events import Events

MOST_STEPS = 100_000_000
MOST_STORED_BYTES = 4e9
_BYTES_PER_COMPONENT = 128  # of a stored step
_FEWEST_STEPS = 10  # longer steps could pass over all that happens
_FEWEST_WITH_SWITCHES = 100  # where f reads t and branches, as it does to make a pulse
_NO_TIMES, _NO_EVENTS = np.zeros(0), np.zeros((4, 0))


class Course:
    """Attributes: `control` and `watched_field` go to compiled code; `clock` is the one in `control`."""

    def __init__(
        self, problem: InitialValueProblem, events: Events | None, keep: bool, calibrated: bool
    ) -> None:
        self.problem, self.keeps_pieces, self.calibrated = problem, keep, calibrated
        span, step = abs(problem.t_end - problem.t0), problem.step
        stored = int(MOST_STORED_BYTES / (_BYTES_PER_COMPONENT * (len(problem.y0) + 1)))
        self.budget = problem.step_budget or (stored if keep else MOST_STEPS)
        if isinstance(step, float) and problem.step_budget is None and math.inf > span / step > self.budget:
            raise ValueError(
                f"`step` = {step:g} needs {span / step:.3g} steps, over the limit of {self.budget}; "
                "pass `t_eval` to keep less, or raise `step_budget`"
            )
        fewest = _FEWEST_WITH_SWITCHES if problem.field.state.may_pulse else _FEWEST_STEPS
        self.control = Control(
            record(
                control.CLOCK,
                t=problem.t0,
                direction=problem.direction,
                max_step=min(problem.max_step, max(span / fewest, problem.first_step or 0)),
                origin=problem.t0,
                spacing=problem.direction * step if isinstance(step, float) else 0,
                budget=self.budget,
                fixed=step is not None,
            ),
            problem.tolerance,
            step if isinstance(step, np.ndarray) else _NO_TIMES,
            events.watched if events else _NO_EVENTS,
        )
        self.clock, self.events = fields_of(self.control.clock), events
        self.watched_field = events.field.compiled if events else _no_field()

    def largest_first_step(self) -> float:
        """A bound, with its sign, on the step that follows a start; on a fixed grid, that step."""
        problem, clock = self.problem, self.clock
        t, step = clock.t, problem.step
        if isinstance(step, np.ndarray):
            clock.cursor = np.searchsorted(problem.direction * step, problem.direction * t, side="right")
            size = abs(step[clock.cursor] - t)
        elif step is not None:
            clock.cursor, size = int(abs(t - problem.t0) / step), step
        elif problem.first_step is not None and t == problem.t0:
            size = problem.first_step
        else:
            size = largest_restart(clock)
        return problem.direction * float(min(size, abs(clock.stop - t)))

    def on_grid(self, t: Floats) -> NDArray[np.bool_]:
        """Which of a piece's nodes are its ends, or among the fixed steps."""
        step, origin = self.problem.step, self.problem.t0
        if isinstance(step, float):
            spacing = self.problem.direction * step
            shown = t == origin + np.round((t - origin) / spacing) * spacing
        else:
            shown = np.isin(t, self.control.grid)
        shown[[0, -1]] = True
        return shown

    def begin(self, h: float, exponent: int, growth: float) -> None:
        """Prepare for a method that suggests the step h, and whose error estimate grows like h^exponent."""
        clock, first_step = self.clock, self.problem.first_step
        h = first_step if first_step is not None and clock.t == self.problem.t0 else h
        restart_control(clock, h, exponent, growth)


@compiled
def largest_restart(clock: Record) -> float:
    """A bound on an adaptive step after a start. Small steps let the error estimate cross a jump too."""
    if clock.status == control.JUMP:
        return 4 * clock.last_h
    return 0.2 * clock.max_step if clock.max_step < math.inf else max(1e-2, abs(clock.t))


@compiled
def restart_control(clock: Record, h: float, exponent: float, growth: float) -> None:
    clock.h, clock.exponent, clock.growth = h, exponent, growth
    clock.hunting, clock.last_h = False, 0.0
    clock.last_error = clock.usual_error = control.TARGET


@cache
def _no_field() -> Field:
    return Field(np.zeros((0, 4), np.uint32), np.zeros((0, 0)), np.zeros(0, np.uint32), record(FIELD_STATE))
