"""Run any method from stop to stop: restarts, events, resets, calibration and failure."""

import math
from collections.abc import Callable, Container
from typing import Any, Protocol

import numpy as np

from probode.arrays import TINY, Floats
from probode.calibration.bars import ERRORS
from probode.calibration.calibrator import Calibrator
from probode.curve import Hermite
from probode.inputs import InitialValueProblem, check_state
from probode.posterior import Piece
from probode.stepping import control
from probode.stepping.course import Course
from probode.stepping.events import Events, Occurrence, resolution
from probode.stepping.output import Output

FINISHED = 0, "The solver successfully reached the end of the integration interval."
TERMINATED = 1, "A termination event occurred."
PACE_STEPS = 100_000  # steps over which the pace of a solve is judged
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


class Ended(Exception):
    """Carries the status and message with which a solve ends."""


class Overlooked(Exception):
    """A long step has passed over something, such as a pulse. Carries a `max_step` that should not."""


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
        self._calibrator: Calibrator | None = None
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
                    raise Ended(
                        -1, f"No terminal event occurred up to t = {self.clock['t']:g}. Check `events`."
                    )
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
        if piece.curve is not None and self.course.calibrated:
            self._calibrator = self._calibrator or Calibrator(self.problem, self.course.keeps_pieces)
            piece.bars = self._calibrator(piece)
            if (h := self._calibrator.overlooked) and piece.mean is piece.curve:
                self._consider_repeating(h)
        occurrence = self.events.scan(piece) if self.events else None
        if occurrence:
            before = self.problem.direction * piece.t < self.problem.direction * occurrence.t
            piece.t = np.append(piece.t[before], occurrence.t)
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
        self.output.add(piece, self.stepper.name)
        for observer in self.observers:
            observer(piece)
        if occurrence:
            self._handle(piece, occurrence)
        return occurrence is not None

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
        if self._calibrator and piece.bars is not None:
            self._calibrator.restart(self.y, piece.bars(piece.t[-1:])[ERRORS, 0])
        self.clock.t, self.clock.status = t, control.RUNNING
        self._reset(events.resets[occurrence.event], t, occurrence.delay, occurrence.event)

    def _reset(self, reset: Any, t: float, delay: float, event: int | None = None) -> None:
        """Set the state anew. The true solution, estimated as y - e, takes the same reset `delay` later."""
        problem, layout, before = self.problem, self.problem.layout, self.y

        def apply(t: float, y: Floats) -> Floats:
            if (state := layout.call(reset, problem.args, t, y.copy())) is None:
                raise TypeError("`reset` returned None; it must return the state to go on from")
            state = check_state(np.ravel(state), "reset(t, y)")
            if (state := layout.to_solver(state)).shape != y.shape or state.dtype != float:
                raise ValueError("`reset` must return a state of the shape and kind of `y0`")
            return state

        self.y = apply(t, before)
        if self.course.calibrated:
            calibrator = self._calibrator = self._calibrator or Calibrator(problem, self.course.keeps_pieces)
            true = before - calibrator.error
            if reset in self._opaque_resets:  # a second call would repeat its side effects
                change = problem.field(t, before) - problem.field(t, self.y) if problem.mass is None else 0
                true = self.y - calibrator.error + delay * change
            elif delay and problem.mass is None:
                true = apply(t + delay, true + delay * problem.field(t, before)) - delay * problem.field(
                    t, self.y
                )
            else:
                true = apply(t, true) if calibrator.error.any() else self.y
            calibrator.restart(self.y, self.y - true)
        self.output.restart()
        if self.events:
            self.events.restart(t, self.y, event)

    def _react(self, status: int) -> None:
        clock = self.clock
        if status >= control.TOO_SMALL:
            raise Ended(-1, self._explain(status))
        if status == control.JUMP:
            if self._jumped_in_time():
                self._end_lag()
            quick = abs(clock.t - self._last_jump) < 1e5 * clock.last_h
            self._last_jump, self._quick_jumps = clock.t, (self._quick_jumps + 1) * quick
            if self._quick_jumps >= CHATTER:
                clock.calm_until = 2 * clock.steps + 1000
        steps, (earlier_steps, earlier_t) = clock.steps, self._pace
        if (
            steps >= earlier_steps + PACE_STEPS
            and self.problem.step_budget is None
            and not self.problem.fixed
        ):
            self._pace = steps, clock.t
            needed = (
                (steps - earlier_steps)
                * abs(self.problem.t_end - clock.t)
                / (abs(clock.t - earlier_t) + TINY)
            )
            if math.inf > needed > 2 * self.course.budget:
                raise Ended(
                    -1,
                    f"The solve has stalled at t = {clock['t']:.12g}: it would need {needed:.1e} more "
                    "steps. `fun` may switch back and forth there, or be too stiff for the method. "
                    "Loosen the tolerances, or set `step_budget` to go on.",
                )

    def _jumped_in_time(self) -> bool:
        field, clock = self.problem.field, self.clock
        if field.reason is None:
            return field.state.may_pulse
        return (field(clock.t - clock.direction * clock.last_h, self.y) != field(clock.t, self.y)).any()

    def _end_lag(self) -> None:
        """The true solution meets a jump in t when the mean does, however far it lags."""
        if self._calibrator:
            self._calibrator.end_lag()

    def _check_budget(self) -> None:
        if self.clock.steps >= self.course.budget:
            raise Ended(-1, self._explain(control.OUT_OF_STEPS))

    def _explain(self, status: int) -> str:
        where, largest = f"at t = {self.clock['t']:.12g}", abs(self.y).max()
        if status == control.OUT_OF_STEPS:
            return (
                f"The budget of {self.course.budget} steps ran out {where}. Raise `step_budget` or loosen "
                "the tolerances; for a stiff problem use method='auto', and for a long one `t_eval`."
            )
        smaller = "Try a smaller `step`, or none. " if self.problem.fixed else ""
        if status == control.NOT_FINITE:
            return (
                f"`fun` or the solution is NaN or infinite {where}, where max |y| = {largest:.3g}. "
                f"{smaller}Check whether the solution blows up or leaves the domain of `fun`."
            )
        if status == control.NOT_CONVERGED:
            return (
                f"Newton's iteration does not converge {where}, where max |y| = {largest:.3g}. "
                f"{smaller}Check whether the solution blows up, and any `jac` and `jac_sparsity`."
            )
        return (
            f"Required step size is less than spacing between numbers {where}. The solution may blow up "
            f"there: max |y| = {largest:.3g}. If it should not, check `fun`, declare a jump in `tstops`, "
            "or shift the times towards zero."
        )
