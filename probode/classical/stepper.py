"""A tableau as a `Stepper`: it owns the arrays of the compiled loop, and hands over dense output."""

from contextlib import suppress
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial.chebyshev import chebder

from probode import recycling
from probode.arrays import Floats, fields_of, record
from probode.classical.damped_newton import coupled_matrix, iterate_damped
from probode.classical.extension import extend
from probode.classical.loop import WINDOW_STATE, Window, advance
from probode.classical.newton import Newton, Splitting
from probode.classical.splitting import block_ends, prepare_newton, split
from probode.classical.stages import DenseOutput, Scheme, Step
from probode.classical.tableau import ButcherTableau
from probode.curve import Mean
from probode.field.sparsity import TooLarge
from probode.filter.start import initial_series
from probode.inputs import InitialValueProblem
from probode.linalg import Banded
from probode.posterior import Piece
from probode.stepping.course import Course

_WINDOW_BYTES, _WINDOW_STEPS = 2**22, 2048
_GROWTH = 5.0
_MOST_START_DEGREE = 5
_NO_KICKS = np.zeros(0), np.zeros((0, 0))


class Plan(NamedTuple):
    """All that follows from the tableau and the kind of steps."""

    scheme: Scheme
    splitting: Splitting | None
    series: Floats  # of `DenseOutput`
    exponent: int  # of the error estimate
    own_stages: int
    widest: int  # the most stages in a block
    overreaches: bool  # whether a node lies outside the step


@lru_cache(maxsize=64)
def _plan(tableau: ButcherTableau, fixed: bool) -> Plan:
    if not tableau.is_consistent:
        raise ValueError(
            f"The weights `b` sum to {tableau.b.sum():.10g}, not 1, so the method does not converge."
        )
    extension = extend(tableau)
    s = extension.fixed_stages if fixed else len(extension.b)
    A, dense = extension.A[:s, :s].copy(), extension.dense[:, :s]
    c, ends = A.sum(axis=1), block_ends(A)
    c[abs(c - 1) < 1e-14] = 1
    errors = np.zeros((0, s)) if fixed else np.ascontiguousarray(extension.errors)
    series = np.zeros((2, s, len(dense)))
    series[0], series[1, :, :-1] = dense.T, chebder(dense, scl=2).T
    return Plan(
        Scheme(A, extension.b[:s], c, errors, ends, extension.end),
        None if tableau.is_explicit else split(extension),
        series,
        extension.error_order + 1,
        tableau.stages + int(tableau.A[0].any()),
        int(np.bincount(ends).max()),
        bool(abs(c - 0.5).max() > 0.5 + 1e-9),
    )


class TableauStepper:
    """`room` is the most steps in a piece; by default it suits the size of the problem."""

    def __init__(
        self, tableau: ButcherTableau, problem: InitialValueProblem, course: Course, room: int | None = None
    ) -> None:
        if problem.invariants is not None:
            raise ValueError("`invariants` are observations of a filter; a Runge-Kutta `method` takes none")
        if problem.mass is not None and np.linalg.matrix_rank(tableau.A) < tableau.stages:
            raise ValueError(
                f"`mass` needs a tableau with an invertible A, such as 'RadauIIA', not {tableau.name}"
            )
        self.tableau, self.problem, self.course, self.name = tableau, problem, course, tableau.name
        self.plan = _plan(tableau, problem.fixed)
        d, s = len(problem.y0), len(self.plan.scheme.b)
        nodes = 1 + (room or min(max(_WINDOW_BYTES // (8 * s * d + 1), 2), _WINDOW_STEPS))
        arrays = np.empty(nodes), recycling.empty(nodes, d), recycling.empty(nodes, s, d), np.empty((2, d))
        self.window = Window(record(WINDOW_STATE), *arrays, *_NO_KICKS)
        self.state = fields_of(self.window.state)
        self.newton: Newton | None = None

    def start(self, y: Floats) -> None:
        problem, plan, clock = self.problem, self.plan, self.course.clock
        t, unit = clock.t, self.course.largest_first_step()
        self.window.t[0], self.window.y[0] = t, y
        if plan.overreaches and not problem.stops:  # holding its stages within the span would cost the order
            problem.field.confine(-np.inf, np.inf)
        if self.newton is not None:
            state = fields_of(self.newton.state)
            state.linearized, state.slow = -1, True
        elif plan.splitting is not None:
            self.newton = prepare_newton(problem, plan.splitting, plan.own_stages, plan.widest, t, y)
            self._last_resort = LastResort(problem, plan.scheme, self.window, self.newton)
        h = 1e-4 * abs(unit)  # a DAE has no Taylor series to hand
        if problem.mass is None and not problem.fixed:
            scale, degree = problem.scale(y), min(plan.exponent + 1, _MOST_START_DEGREE)
            h = initial_series(problem.field, t, y, degree, unit, scale).h
        self.course.begin(h, plan.exponent, _GROWTH)

    def advance(self) -> Piece | None:
        steps = self.take_steps()
        return None if steps is None else Piece(steps.t, steps)

    def mean(self, steps: DenseOutput) -> Mean:
        return steps

    def run(self) -> int:
        """Fill the window until the clock's status changes, and count the steps in it."""
        course, window, field = self.course, self.window, self.problem.field.compiled
        self.state.count = 0
        advance(field, course.control, course.watched_field, self.plan.scheme, window, self.newton)
        return self.state.count

    def take_steps(self) -> DenseOutput | None:
        window, n = self.window, self.run()
        if n == 0:
            return None
        copy = np.copy if self.course.keeps_pieces else _passing_copy
        arrays = window.t[: n + 1].copy(), copy(window.y[: n + 1]), copy(window.slopes[1 : n + 1])
        window.t[0], window.y[0], window.slopes[0] = window.t[n], window.y[n], window.slopes[n]
        return DenseOutput(*arrays, self.plan.series)


def _passing_copy(array: Floats) -> Floats:
    """A copy that is soon dropped, in memory that the next one will use again."""
    copy = recycling.empty(*array.shape)
    copy[:] = array
    return copy


class LastResort:
    """What the compiled loop calls when the simplified iteration fails on a fixed step."""

    def __init__(self, problem: InitialValueProblem, scheme: Scheme, window: Window, newton: Newton) -> None:
        self.problem, self.scheme, self.window, self.newton = problem, scheme, window, newton
        fields_of(newton.state).last_resort = id(self)

    @cached_property
    def matrix(self) -> Banded:
        assert self.problem.linearizer.pattern is not None
        return coupled_matrix(self.problem.linearizer.pattern, len(self.newton.points))

    def __call__(self) -> None:
        window, newton, state = self.window, self.newton, fields_of(self.newton.state)
        n, state.outcome = fields_of(window.state).count, np.inf
        step = Step(window.t[n], window.t[n + 1], window.y[n], window.slopes[n + 1])
        field, flat = self.problem.field.compiled, newton.residuals.ravel()
        with suppress(TooLarge):
            state.outcome = iterate_damped(field, self.scheme, newton, step, state.block, self.matrix, flat)
