"""Carry the error estimate from piece to piece."""

import math
from functools import cache
from typing import Any

import numpy as np

from probode import recycling
from probode.arrays import Floats
from probode.calibration.bars import Bars, add_spread, remember
from probode.calibration.error_equation import REST, WORK_ROWS, integrate_error, stage_weights
from probode.calibration.path import (
    BUMP,
    ERROR,
    LAST_ERROR,
    LAST_LAG,
    LAST_MEAN,
    MEMORY_ROWS,
    OVERLOOKED,
    SLOPE,
    TOTAL_COUNT,
    TOTALS,
    Grid,
)
from probode.compilation import compiled
from probode.curve import Hermite, Mean
from probode.field.evaluation import Jacobian
from probode.field.sparsity import TooLarge, full_pattern, no_jacobian
from probode.field.vector_field import spectral_radius
from probode.inputs import InitialValueProblem
from probode.linalg import Banded

_NO_ROOM = np.empty((0, 4, 0))
_PROJECTION_STEPS = 8
_FEWEST_PARTS, _MOST_PARTS = 4, 256  # into which a fixed step that is too large is cut


class Calibrator:
    """Unless the bars are to be kept, those of each piece overwrite the last."""

    def __init__(self, problem: InitialValueProblem, keep: bool) -> None:
        self._keep, self._room = keep, _NO_ROOM
        self.problem, self._steps, d = problem, 0, len(problem.y0)
        self.memory, self.work = np.zeros((MEMORY_ROWS, max(d, TOTAL_COUNT))), np.zeros((WORK_ROWS, d))
        self.memory[: LAST_MEAN + 1, :d] = problem.y0
        self._levels: Any = None  # of the invariants

    @property
    def error(self) -> Floats:
        """The estimate at the end of the last piece."""
        return self._last(LAST_ERROR)

    @property
    def overlooked(self) -> float:
        """The longest step so far between whose ends f did something that they do not show; or 0."""
        return self.memory.item(TOTALS, OVERLOOKED)

    def restart(self, mean: Floats, error: Floats) -> None:
        self._last(LAST_MEAN)[:], self._last(LAST_ERROR)[:] = mean, error
        self._levels = None
        self.end_lag()

    def end_lag(self) -> None:
        """Go on from the whole error."""
        self.memory[TOTALS, LAST_LAG] = 0.0

    def _last(self, row: int) -> Floats:
        return self.memory[row, : len(self.problem.y0)]

    def __call__(self, mean: Mean, curve: Hermite, stiff: bool) -> Bars:
        """The bars of `mean`, from the error equation along `curve`, which is that mean or lies near it."""
        self._steps += len(curve.t) - 1
        before = self.memory.copy() if self.problem.fixed else None
        path, visible = self._estimate(curve, stiff, mean)
        if visible and before is not None:  # nothing has made sure that these steps resolve the error
            self.memory, parts = before, self._parts(curve, path)
            curve = curve.refined(parts or _FEWEST_PARTS)
            path, _ = self._estimate(curve, parts is None, mean)
        if mean is not curve:
            self._last(LAST_MEAN)[:] = mean(curve.t[-1:], 0)[0]
        return Bars(curve.t, path)

    def _estimate(self, curve: Hermite, implicit: bool, mean: Mean) -> tuple[Floats, bool]:
        """The error path along `curve`, and whether it is a visible part of the solution."""
        problem, (nodes, terms, d), rest = self.problem, curve.states.shape, self.work[REST]
        if self._keep or len(self._room) < nodes:
            self._room = recycling.empty(nodes, 4, d)
        path, states, lags = self._room[:nodes], curve.states.reshape(nodes, -1), np.empty(nodes)
        weights = stage_weights(terms, False, explicit_parts(self._steps, problem.accuracy))
        grid = Grid(curve.t, curve.units, states, problem.tolerance, lags, weights, np.empty((6, 2 * terms)))
        if problem.invariants is None:
            implicit = self._integrate(grid, path, implicit)
        else:
            implicit = self._integrate_on_invariants(grid, path, implicit)
        if mean is not curve:
            offset = _offset(mean, curve)
            path[:, :3] += offset
            rest += offset[-1, ERROR]
        return path, add_spread(grid, rest, implicit, problem.fixed, self.memory, path)

    def _integrate(self, grid: Grid, path: Floats, implicit: bool) -> bool:
        """Use the explicit rule if it may and does prove stable; say whether the implicit one ran."""
        problem, field, arrays = self.problem, self.problem.field.compiled, (self.memory, path, self.work)
        if not implicit and integrate_error(field, *_explicit(), grid, *arrays):
            return False
        try:
            pattern, jacobian = problem.linearizer.prepare(grid.t[0], grid.states[0, : path.shape[2]])
        except TooLarge:
            if implicit:
                raise
            return False  # the estimate stands, and errs on the wide side
        grid = grid._replace(weights=stage_weights(grid.weights.shape[2] // 2, True, 1))
        integrate_error(field, jacobian, pattern.matrix(float), pattern.matrix(complex), grid, *arrays)
        return True

    def _integrate_on_invariants(self, grid: Grid, path: Floats, implicit: bool) -> bool:
        """The true solution keeps the invariants, so its estimate is put back on them every few steps."""
        problem, invariants, rest = self.problem, self.problem.invariants, self.work[REST]
        assert invariants is not None
        if self._levels is None:
            self._levels = invariants(grid.t[0], self._last(LAST_MEAN) - self.error)
        for first in range(0, len(path) - 1, _PROJECTION_STEPS):
            part = slice(first, first + _PROJECTION_STEPS + 1)
            nodes = grid._replace(
                **{name: getattr(grid, name)[part] for name in ("t", "units", "states", "lags")}
            )
            bump = path[first, BUMP].copy()
            implicit = self._integrate(nodes, path[part], implicit)
            path[first, BUMP] = bump if first else 0.0
            y = nodes.states[-1, : len(rest)] - rest
            scale = problem.scale(abs(y) + abs(nodes.states[-1, len(rest) : 2 * len(rest)]))
            values, gradient = invariants.linearize(nodes.t[-1], y, scale)
            if np.isfinite(gradient).all():
                change = scale * np.linalg.lstsq(gradient * scale, values - self._levels, rcond=1e-8)[0]
                rest += change
                path[part][-1, ERROR] += change
            remember(nodes, rest, self.memory, path[part])
        return implicit

    def _parts(self, curve: Hermite, path: Floats) -> int | None:
        """How many parts of a step make the explicit rule accurate; None if too many would."""
        problem = self.problem
        if problem.mass is not None:
            return None
        nodes = np.unique(np.linspace(0, len(curve.t) - 1, 5).astype(int))
        states = np.nan_to_num(curve.states[nodes, 0] - path[nodes, ERROR])
        states[1:] = np.where(abs(path[nodes[1:], ERROR]) < abs(states[0]), states[1:], states[0])
        rate = max(
            spectral_radius(problem.field, t, y, problem.scale(y)) for t, y in zip(curve.t[nodes], states)
        )
        parts = 4 * rate * abs(np.diff(curve.t)).max()
        return max(int(parts), _FEWEST_PARTS) if parts <= _MOST_PARTS else None


@compiled
def explicit_parts(steps: int, accuracy: float) -> int:
    """Into how many parts to cut each step, since the rule's own error mounts in a long solve."""
    return 1 if steps < -320 * math.log10(min(accuracy, 1e-3)) else 2 if steps < 500_000 else 3


@cache
def _explicit() -> tuple[Jacobian, Banded, Banded]:
    return *no_jacobian(), full_pattern(0).matrix(complex)


def _offset(mean: Mean, curve: Hermite) -> Floats:
    """The mean less the curve, as the first three rows of an error path."""
    t, h = curve.t, np.diff(curve.t)[:, None]
    offset = np.zeros((len(t), 3, curve.states.shape[2]))
    value, slope = (mean(t, k) - curve(t, k) for k in (0, 1))
    middles = t[:-1] + h[:, 0] / 2
    cubic = (value[:-1] + value[1:]) / 2 + h * (slope[:-1] - slope[1:]) / 8
    offset[:, ERROR], offset[:, SLOPE] = value, slope
    offset[1:, BUMP] = mean(middles, 0) - curve(middles) - cubic
    return offset
