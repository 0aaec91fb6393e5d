"""The full Newton iteration with damping: the last resort of a fixed implicit step."""

import math

import numpy as np

from probode.arrays import Floats
from probode.classical.newton import (
    SCALE,
    Newton,
    find_residuals,
    guess,
    linearize,
    place_stages,
    rescale,
    stage_norm,
)
from probode.classical.stages import Scheme, Step, stage_time
from probode.compilation import compiled, entry_point, uint64
from probode.field.evaluation import Field, account
from probode.field.sparsity import Pattern
from probode.linalg import Banded, copy, factorise, fill, solve

_MOST_ITERATIONS = 300
_LEAST_DAMPING = 1e-12


def coupled_matrix(pattern: Pattern, stages: int) -> Banded:
    """Room for the Jacobian of `stages` coupled stages. Interleaving them keeps it a band."""
    d, stage = len(pattern.place), np.arange(stages)
    rows, columns = np.broadcast_arrays(
        d * stage[:, None, None] + pattern.rows, d * stage[:, None] + pattern.columns
    )
    place = stages * pattern.place.astype(int) + stage[:, None]
    return Pattern(rows.ravel(), columns.ravel(), place.ravel()).matrix(float)


@compiled
def _factorise_coupled(
    field: Field, scheme: Scheme, newton: Newton, step: Step, first: int, matrix: Banded
) -> None:
    """The true Jacobian of the stage equations, whose block (k, j) is δ_kj M - h A_kj J_k."""
    jacobian, d = newton.jacobian, len(step.y)
    count, stride = scheme.block_ends[first] - first, uint64(matrix.stride)
    fill(matrix.entries, 0.0)
    for k in range(count):
        linearize(field, newton, stage_time(step, scheme.c[first + k]), newton.points[k])
        for j in range(count):
            weight = (step.t_new - step.t) * scheme.A[first + k, first + j]
            for e in range(len(jacobian.entries)):
                row = matrix.place[k * d + jacobian.rows[e]]
                column = matrix.place[j * d + jacobian.columns[e]]
                mass = (j == k) * jacobian.mass[e]
                matrix.entries[row * stride + column] = mass - weight * jacobian.entries[e]
    for unused in range(count * d, len(matrix.place)):
        matrix.entries[matrix.place[unused] * stride + matrix.place[unused]] = 1.0
    factorise(matrix)
    field.state[0].nlu += 1
    account(field.state, 0.2 * len(matrix.entries) * matrix.lower)


@compiled
def _shift(scheme: Scheme, newton: Newton, step: Step, first: int, share: float) -> None:
    for k in range(scheme.block_ends[first] - first):
        for i in range(len(step.y)):
            step.slopes[first + k, i] += share * newton.updates[k, i]
    place_stages(scheme, newton, step, first)


@entry_point
def iterate_damped(
    field: Field, scheme: Scheme, newton: Newton, step: Step, first: int, matrix: Banded, flat: Floats
) -> float:
    """Take the largest share of each update after which the next one, on the same matrix, is shorter.

    `flat` is a view of `newton.residuals`.
    """
    count, h, share = scheme.block_ends[first] - first, abs(step.t_new - step.t), 1.0
    fill(flat, 0.0)
    guess(scheme, newton, step, step.slopes, first, 0.0)
    for _ in range(_MOST_ITERATIONS):
        _factorise_coupled(field, scheme, newton, step, first, matrix)
        find_residuals(field, scheme, newton, step, first)
        rescale(newton, step.y, count, True)
        if math.isnan(stage_norm(newton, newton.residuals, count)):
            return np.nan
        solve(matrix, flat)
        for k in range(count):
            copy(newton.updates[k], newton.residuals[k])
        _equalise(newton, count, h)
        size, share = h * stage_norm(newton, newton.updates, count), min(1.0, 8 * share)
        if not size < np.inf:
            break
        _shift(scheme, newton, step, first, share)
        while True:
            find_residuals(field, scheme, newton, step, first)
            solve(matrix, flat)
            after = h * stage_norm(newton, newton.residuals, count)
            if max(size, after) < 0.1 * field.state[0].difference and share == 1:
                return 0.0  # the convergence is quadratic, so what remains is rounding
            if after < (1 - share / 4) * size:
                break
            if share < _LEAST_DAMPING:
                return np.inf
            share /= 2
            _shift(scheme, newton, step, first, -share)
    return np.inf


@compiled
def _equalise(newton: Newton, count: int, h: float) -> None:
    """Give components that are still zero the scale of the largest move, so that they can leave it."""
    scale, largest = newton.work[SCALE], 0.0
    for k in range(count):
        for i in range(len(scale)):
            largest = max(largest, h * abs(newton.updates[k, i]))
    for i in range(len(scale)):
        scale[i] += largest
