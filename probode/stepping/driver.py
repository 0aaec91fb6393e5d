"""Run any method from stop to stop: restarts, events, resets, calibration and failure."""

import math
from collections.abc import Callable, Container
from typing import Any, Protocol

import numpy as np

from probode.arrays import Floats
from probode.calibration.bars import ERRORS
from probode.calibration.calibrator import Calibrator
from probode.curve import Hermite
from probode.inputs import InitialValueProblem
from probode.posterior import Piece
from probode.stepping import control
from probode.stepping.course import Course
from probode.stepping.endings import FINISHED, PACE_STEPS, TERMINATED, Ended, Overlooked, check_pace, explain
from probode.stepping.events import Events, Occurrence, resolution
from probode.stepping.output import Output
from probode.stepping.resets import apply_reset, error_after_reset

_CHECKPOINTS = 32
_HORIZON = 1e150  # where an infinite span ends, before the steps overflow
LONG_STEP = 1e-3  # as a share of the span
CHATTER = 10  # jumps in quick succession that turn the search for them off for a while


class Stepper(Protocol):
    """A method, made from the `InitialValueProblem` and the `Course`."""

    @property
    def name(self) -> str:
        """What is running now."""

    def start(self, y: Floats) -> None:
        """Forget all but y, at the clock's time, and call `Course.begin`. The clock's status says why."""

    def advance(self) -> Piece | None:
        """Step until the clock's status changes, and return the steps that are final.

        After FULL and EVENT it is called again; after any other status, `start` comes first.
        Unless `Course.keeps_pieces`, either call may overwrite the last piece.
        """


class Driver:
    def __init__(
        self,
        problem: InitialValueProblem,
        course: Course,
        stepper: Stepper,
        output: Output,
        events: Events | None,
        observers: list[Callable[[Piece], None]],
        opaque_resets: Container[Any] = (),
    ) -> None:
        self._opaque_resets = opaque_resets
        self.problem, self.course, self.clock = problem, course, course.clock
        self.stepper, self.output, self.events, self.observers = stepper, output, events, observers
        self.y = problem.y0
        self.checkpoints: list[tuple[float, Floats]] = []  # where a trace is compared with the function
        self.calibrator = Calibrator(problem, course.keeps_pieces) if course.calibrated else None
        self._pace = 0, problem.t0
        self._last_jump, self._quick_jumps = problem.t0, 0

    def run(self) -> tuple[int, str]:
        """SciPy's status and message."""
        problem = self.problem
        try:
            if self.events:
                self.events.restart(problem.t0, self.y)
            declared = False
            for stop, reset in [*problem.stops, (problem.t_end, None)]:
                if math.isinf(stop) and len(self.y):
                    self._run_leg(math.copysign(_HORIZON, stop), declared)
                    raise Ended(-1, f"No terminal event occurred up to t = {self.clock.t:g}. Check `events`.")
                if stop != self.clock.t and len(self.y):
                    self._run_leg(stop, declared)
                declared = True
                if reset is not None:
                    self._reset(reset, stop, 0.0)
        except Ended as end:
            return end.args[0], end.args[1]
        return FINISHED

    def _run_leg(self, stop: float, declared: bool) -> None:
        clock, field, t = self.clock, self.problem.field, self.clock.t
        # At a declared stop, each side sees its own branch of f.
        field.confine(
            math.nextafter(t, stop) if declared else t,
            stop if stop == self.problem.t_end else math.nextafter(stop, t),
        )
        clock.stop, clock.status = stop, control.RUNNING
        if declared:
            self._end_lag()
        while clock.t != stop:
            if clock.status not in (control.FULL, control.EVENT):
                self._check_budget()
                self.stepper.start(self.y)
            clock.status = control.RUNNING
            piece = self.stepper.advance()
            if piece is None or not self._take(piece):
                self._react(clock.status)
            del piece  # so that the next one can reuse its memory

    def _take(self, piece: Piece) -> bool:
        """Calibrate and record `piece`; say whether an event has reset the state."""
        if self.calibrator and piece.curve is not None:
            piece.bars = self.calibrator(piece.mean, piece.curve, piece.stiff)
            if (h := self.calibrator.overlooked) and piece.mean is piece.curve:
                self._consider_repeating(h)
        occurrence = self.events.scan(piece) if self.events else None
        if occurrence:
            before = self.problem.direction * piece.t < self.problem.direction * occurrence.t
            piece.t = np.append(piece.t[before], occurrence.t)
        self._note_states(piece)
        self.output.add(piece, self.stepper.name)
        for observer in self.observers:
            observer(piece)
        if occurrence:
            self._handle(piece, occurrence)
        return occurrence is not None

    def _note_states(self, piece: Piece) -> None:
        """Keep the last state, and some from which to check the trace."""
        middle = len(piece.t) // 2
        if isinstance(piece.mean, Hermite) and piece.mean.t is piece.t:
            halfway, self.y = piece.mean.states[middle, 0].copy(), piece.mean.states[-1, 0].copy()
        else:
            halfway, self.y = piece.mean(piece.t[[middle, -1]], 0)
        if self.problem.field.reason is None:
            if self.problem.field.has_switches:  # each branch needs a witness
                times = piece.t[:-1] + np.diff(piece.t) / 2
                times = times[:: len(times) // 8 + 1]
                self.checkpoints += zip(times.tolist(), piece.mean(times, 0))
            self.checkpoints.append((piece.t.item(middle), halfway))
            del self.checkpoints[_CHECKPOINTS // 2 : -_CHECKPOINTS // 2]

    def _consider_repeating(self, h: float) -> None:
        """Across a short step, such as one over a jump, the error may leap for good reasons."""
        problem = self.problem
        if not (problem.fixed or self._opaque_resets) and h > LONG_STEP * abs(problem.t_end - problem.t0):
            raise Overlooked(h / 8)

    def _handle(self, piece: Piece, occurrence: Occurrence) -> None:
        events, t = self.events, occurrence.t
        assert events is not None
        if events.is_spent(occurrence.event):
            raise Ended(*TERMINATED)
        found = events.found[occurrence.event]
        if len(found) > 1 and abs(t - found[-2].t) < 100 * resolution(t, self.clock.max_step % math.inf):
            raise Ended(
                -1,
                f"Events accumulate at t = {t:.12g}, and each resets the state. Try `terminal`.",
            )
        if self.calibrator and piece.bars is not None:
            self.calibrator.restart(self.y, piece.bars(piece.t[-1:])[ERRORS, 0])
        self.clock.t, self.clock.status = t, control.RUNNING
        self._reset(events.resets[occurrence.event], t, occurrence.delay, occurrence.event)

    def _reset(self, reset: Any, t: float, delay: float, event: int | None = None) -> None:
        """Set the state anew. The true solution takes the same reset `delay` later."""
        before, self.y = self.y, apply_reset(self.problem, reset, t, self.y)
        if self.calibrator:
            repeatable = None if reset in self._opaque_resets else reset
            error = error_after_reset(
                self.problem, repeatable, t, delay, before, self.y, self.calibrator.error
            )
            self.calibrator.restart(self.y, error)
        self.output.restart()
        if self.events:
            self.events.restart(t, self.y, event)

    def _react(self, status: int) -> None:
        clock = self.clock
        if status >= control.TOO_SMALL:
            raise Ended(-1, explain(status, self.course, self.y))
        if status == control.JUMP:
            if self._jumped_in_time():
                self._end_lag()
            quick = abs(clock.t - self._last_jump) < 1e5 * clock.last_h
            self._last_jump, self._quick_jumps = clock.t, (self._quick_jumps + 1) * quick
            if self._quick_jumps >= CHATTER:
                clock.calm_until = 2 * clock.steps + 1000
        if clock.steps >= self._pace[0] + PACE_STEPS:
            check_pace(self.course, *self._pace)
            self._pace = clock.steps, clock.t

    def _jumped_in_time(self) -> bool:
        field, clock = self.problem.field, self.clock
        if field.reason is None:
            return field.state.may_pulse
        return (field(clock.t - clock.direction * clock.last_h, self.y) != field(clock.t, self.y)).any()

    def _end_lag(self) -> None:
        """The true solution meets a jump in t when the mean does, however far it lags."""
        if self.calibrator:
            self.calibrator.end_lag()

    def _check_budget(self) -> None:
        if self.clock.steps >= self.course.budget:
            raise Ended(-1, explain(control.OUT_OF_STEPS, self.course, self.y))
