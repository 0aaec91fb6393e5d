"""One Gaussian process over the whole solve, put together from pieces.

Everything here is real and of first order, with times along the first axis.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

import numpy as np

from probode.arrays import Floats, Indices
from probode.calibration.bars import ERRORS, SPREADS, Bars
from probode.curve import Hermite, Mean


class Process(Protocol):
    """A method's own uncertainty about its mean, from one start to the next."""

    def std(self, times: Floats, derivative: int) -> Floats:
        """Shape (times, d)."""

    def cov(self, times: Floats, derivative: int) -> Floats:
        """Shape (times, d, d)."""

    def sample(self, times: Floats, size: int, rng: np.random.Generator) -> Floats:
        """Joint deviations from the mean, shape (size, times, d)."""


@dataclass
class Piece:
    """Some consecutive steps, as a method hands them over."""

    t: Floats
    mean: Mean
    process: Process | None = None
    curve: Hermite | None = None  # what calibration examines: the mean, or a smooth curve near it
    stiff: bool = False  # whether the steps are too long for an explicit rule
    bars: Bars | None = None


@dataclass
class Known:
    """The mean and `Process` of a solve that took no step."""

    y: Floats
    slope: Floats

    def __call__(self, times: Floats, derivative: int) -> Floats:
        return np.tile(self.slope if derivative else self.y, (len(times), 1))

    def std(self, times: Floats, derivative: int) -> Floats:
        return np.zeros((len(times), len(self.y)))

    def cov(self, times: Floats, derivative: int) -> Floats:
        return np.zeros((len(times), len(self.y), len(self.y)))

    def sample(self, times: Floats, size: int, rng: np.random.Generator) -> Floats:
        return np.zeros((size, len(times), len(self.y)))


class Posterior:
    """The mean, std, covariance and samples of y or y' at any times within the solve.

    With bars it is m + ξ e + spread x, where x is the pieces' process scaled to unit variance.
    Otherwise it is m plus that process. Each restart adds the deviation so far as a constant.
    """

    def __init__(self, pieces: list[Piece], direction: float) -> None:
        self.pieces, self.direction = pieces, direction
        self.has_std = pieces[0].process is not None
        self._calibrated = pieces[0].bars is not None

    def mean(self, times: Floats, derivative: int = 0) -> Floats:
        return self._by_piece(times, lambda piece, part: piece.mean(part, derivative))

    def std(self, times: Floats, derivative: int = 0) -> Floats:
        if self._calibrated:
            return self._by_piece(times, lambda piece, part: piece.bars.std(part, derivative))  # type: ignore[union-attr]
        return self._carried(times, derivative, lambda process, t: process.std(t, derivative), np.hypot)

    def cov(self, times: Floats, derivative: int = 0) -> Floats:
        cov = self._carried(times, derivative, lambda process, t: process.cov(t, derivative), np.add)
        if not self._calibrated:
            return cov
        bars, variance = self._bars(times, derivative), np.einsum("tii->ti", cov)
        known = variance == 0
        factor = bars[:, SPREADS] / np.sqrt(np.where(known, 1.0, variance))
        variance[known] = 1.0
        cov *= factor[:, :, None]
        cov *= factor[:, None, :]
        return cov + bars[:, ERRORS, :, None] * bars[:, ERRORS, None, :]

    def sample(self, times: Floats, size: int, rng: np.random.Generator) -> Floats:
        """Shape (times, size, d)."""
        paths = self._carried(
            times, 0, lambda process, t: process.sample(t, size, rng).swapaxes(0, 1), np.add
        )
        if self._calibrated:
            bars = self._bars(times, 0)[:, :, None]
            std = self._carried(times, 0, lambda process, t: process.std(t, 0), np.hypot)[:, None]
            paths = paths / np.where(std == 0, 1.0, std) * bars[:, SPREADS]
            paths += rng.standard_normal((size, 1)) * bars[:, ERRORS]
        return paths + self.mean(times)[:, None]

    def _bars(self, times: Floats, derivative: int) -> Floats:
        return self._by_piece(times, lambda piece, part: piece.bars(part, derivative).swapaxes(0, 1))  # type: ignore[misc]

    def _by_piece(self, times: Floats, values: Callable[[Piece, Floats], Floats]) -> Floats:
        if len(self.pieces) == 1 or len(times) == 0:
            return values(self.pieces[0], times)
        indices = split_times(times, [piece.t[-1] for piece in self.pieces], self.direction)
        parts = [values(piece, times[index]) for piece, index in zip(self.pieces, indices) if len(index)]
        return _unsorted(parts, indices)

    def _carried(
        self, times: Floats, derivative: int, values: Callable[[Process, Floats], Floats], add: np.ufunc
    ) -> Floats:
        runs = [list(run)[-1] for _, run in groupby(self.pieces, lambda piece: id(piece.process))]
        indices = split_times(times, [run.t[-1] for run in runs], self.direction)
        parts, carried = [], np.zeros(())
        for run, index in zip(runs, indices):
            assert run.process is not None
            both = add(values(run.process, np.append(times[index], run.t[-1])), carried)
            parts.append(both[:-1])
            carried = carried if derivative else both[-1]
        return _unsorted(parts, indices)


def split_times(times: Floats, ends: list[float], direction: float) -> list[Indices]:
    """For each stretch, the indices of its times. A time at a restart belongs to what came before."""
    stretch = np.searchsorted(direction * np.array(ends[:-1]), direction * times)
    order = np.argsort(stretch, kind="stable")
    return np.split(order, np.searchsorted(stretch[order], np.arange(1, len(ends))))


def _unsorted(parts: list[Floats], indices: list[Indices]) -> Floats:
    values = np.empty((sum(map(len, parts)), *parts[0].shape[1:]))
    values[np.concatenate(indices)] = np.concatenate(parts)
    return values
