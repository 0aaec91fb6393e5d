"""The stages of Runge-Kutta steps in compiled code, and the dense output that they give."""

from typing import NamedTuple

import numpy as np

from probode.arrays import Floats, Indices
from probode.compilation import entry_point, inlined, span
from probode.curve import locate
from probode.linalg import copy, fill
from probode.vectors import dot

WIDE = 8  # from this many components on, vector instructions run across them


class Scheme(NamedTuple):
    """An `Extension` of S stages, as the compiled loop reads it."""

    A: Floats  # (S, S)
    b: Floats  # (S,)
    c: Floats  # (S,)
    errors: Floats  # (estimates, S); none on fixed steps
    block_ends: Indices  # (S,): stages from i up to block_ends[i] depend on each other
    end: int  # the stage that is the slope at the end of the step


class Step(NamedTuple):
    t: float
    t_new: float
    y: Floats  # (d,), at t
    slopes: Floats  # (S, d)


@inlined
def accumulate(out: Floats, h: float, weights: Floats, slopes: Floats, first: int, last: int) -> None:
    """out += h Σ_j weights[j] slopes[j] for first <= j < last. A slope without weight may be NaN."""
    if len(out) < WIDE:
        for i in span(0, len(out)):
            total = 0.0
            for j in span(first, last):
                if weights[j] != 0:
                    total += weights[j] * slopes[j, i]
            out[i] += h * total
        return
    for j in span(first, last):
        if weights[j] != 0:
            weight = h * weights[j]
            for i in span(0, len(out)):
                out[i] += weight * slopes[j, i]


@inlined
def step_by(out: Floats, step: Step, weights: Floats, last: int) -> None:
    """out = y + h Σ_j weights[j] slopes[j] for j < last, with y added last so that it is rounded once."""
    if len(out) < WIDE:
        for i in span(0, len(out)):
            total = 0.0
            for j in span(0, last):
                if weights[j] != 0:
                    total += weights[j] * step.slopes[j, i]
            out[i] = step.y[i] + (step.t_new - step.t) * total
        return
    fill(out, 0.0)
    accumulate(out, step.t_new - step.t, weights, step.slopes, 0, last)
    for i in range(len(out)):
        out[i] += step.y[i]


@inlined
def stage_time(step: Step, node: float) -> float:
    return step.t_new if node == 1 else step.t + node * (step.t_new - step.t)


class DenseOutput(NamedTuple):
    """The solution along some steps."""

    t: Floats  # (n + 1,)
    y: Floats  # (n + 1, d)
    slopes: Floats  # (n, S, d)
    series: Floats  # (2, S, m): Chebyshev series of the stages' weights in y and in y'

    def __call__(self, times: Floats, derivative: int = 0) -> Floats:
        """Values at `times`, shape (len(times), d)."""
        out, series = np.empty((len(times), self.y.shape[1])), self.series[derivative]
        work = np.empty((2, max(series.shape) + 1))
        evaluate_steps(self.t, self.y, self.slopes, series, derivative, times, out, work)
        return out


@entry_point
def evaluate_steps(
    t: Floats,
    y: Floats,
    slopes: Floats,
    series: Floats,
    derivative: int,
    times: Floats,
    out: Floats,
    work: Floats,
) -> None:
    chebyshev, weights, n = work[0], work[1], 0
    for point in range(len(times)):
        time = times[point]
        n = locate(t, time, n)
        if derivative == 0 and (time == t[n] or time == t[n + 1]):
            copy(out[point], y[n + (time != t[n])])
            continue
        chebyshev[0], chebyshev[1] = 1.0, 2 * (time - t[n]) / (t[n + 1] - t[n]) - 1
        for k in range(2, series.shape[1]):
            chebyshev[k] = 2 * chebyshev[1] * chebyshev[k - 1] - chebyshev[k - 2]
        for stage in range(len(series)):
            weights[stage] = dot(series, stage * series.shape[1], chebyshev, 0, series.shape[1])
        if derivative:
            fill(out[point], 0.0)
            accumulate(out[point], 1.0, weights, slopes[n], 0, len(series))
        else:
            step_by(out[point], Step(t[n], t[n + 1], y[n], slopes[n]), weights, len(series))
