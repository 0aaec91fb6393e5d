"""Find the roots of event functions along the posterior mean, each with the std of its time."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from probode.arrays import EPSILON, TINY, Floats, Indices
from probode.calibration.bars import ERRORS, SPREADS
from probode.field.vector_field import VectorField
from probode.inputs import InitialValueProblem
from probode.posterior import Piece
from probode.stepping import control

_FRACTIONS = np.arange(1, 7) / 6  # of each step, at which the functions are sampled


class Occurrence(NamedTuple):
    event: int
    t: float
    y: Floats
    delay: float  # the estimated true time less `t`
    std: float


class Events:
    """SciPy's event functions; one with an attribute `reset(t, y)` also changes the state."""

    def __init__(self, events: Any, problem: InitialValueProblem, reason: str | None) -> None:
        functions = (events,) if callable(events) else tuple(events) if np.iterable(events) else (None,)
        if not all(map(callable, functions)):
            raise TypeError("`events` must be a function event(t, y), or a list of them")
        self.problem, self.resets = problem, [getattr(event, "reset", None) for event in functions]
        if not all(reset is None or callable(reset) for reset in self.resets):
            raise TypeError("the `reset` of `events` must be a function reset(t, y) that returns a state")
        self.directions = np.array([float(getattr(event, "direction", 0)) for event in functions])
        self.allowed = np.array([_count(getattr(event, "terminal", None)) for event in functions])
        self.found: list[list[Occurrence]] = [[] for _ in functions]
        t0, y0 = problem.t0, problem.y0
        self.field = VectorField(
            self._call, functions, problem.args, t0, y0, size=len(functions), reason=reason, name="events"
        )
        self.watched = np.zeros((4, len(functions)))
        self.watched[control.DIRECTION] = self.directions
        self._at_start = True
        self._just_reset: int | None = None

    def _call(self, functions: Any, args: tuple[Any, ...], t: Any, y: Any) -> Any:
        values = (self.problem.layout.call(event, args, t, y.copy()) for event in functions)
        return [value[0] if np.shape(value) == (1,) else value for value in values]

    def restart(self, t: float, y: Floats, after: int | None = None) -> None:
        """Begin from a new state, which event `after` has set."""
        self._values = self.watched[control.VALUE] = self.field(t, y)
        self._just_reset = after
        self._arm()

    def _arm(self) -> None:
        left = self.allowed - [len(found) for found in self.found]
        self.watched[control.REMAINING] = np.where([reset is None for reset in self.resets], left, 1)

    def is_spent(self, event: int) -> bool:
        return len(self.found[event]) >= self.allowed[event]

    def scan(self, piece: Piece) -> Occurrence | None:
        """Record the events in `piece`, up to and with the first that ends or resets the solve."""
        t = piece.t
        times = np.append(t[0], t[:-1, None] + np.diff(t)[:, None] * _FRACTIONS)
        times[len(_FRACTIONS) :: len(_FRACTIONS)] = t[1:]
        if self._just_reset is not None:  # step off the root that was just handled
            times[0] += math.copysign(
                min(resolution(t[0], t[1] - t[0]), abs(times[1] - t[0]) / 2), t[1] - t[0]
            )
        values = self.field.at(times, piece.mean(times, 0))
        stepped_off = np.arange(values.shape[1]) == self._just_reset
        values[0] = np.where(stepped_off, values[0], self._values)
        roots = [
            (self.problem.direction * root, event)
            for event in range(values.shape[1])
            for root in self._roots(piece, event, times, values[:, event])
        ]
        self._values, self._at_start, self._just_reset = values[-1], False, None
        counts, hits, ended = [len(found) for found in self.found], [], False
        for time, event in sorted(roots):
            hits.append((event, self.problem.direction * time))
            counts[event] += 1
            if ended := counts[event] >= self.allowed[event] or self.resets[event] is not None:
                break
        for occurrence in self._describe(piece, *map(np.array, zip(*hits))) if hits else ():
            self.found[occurrence.event].append(occurrence)
        self._arm()
        return occurrence if ended else None

    def _roots(self, piece: Piece, event: int, times: Floats, values: Floats) -> list[float]:
        from scipy.optimize import brentq

        def value(t: float) -> float:
            return self.field(t, piece.mean(np.array([t]), 0)[0])[event]

        times, values = _with_dips(value, times, values)
        before, after = np.sign(values[:-1]), np.sign(values[1:])
        crossing = (before != after) & (before != 0) & np.isfinite(before + after)
        crossing[0] |= self._at_start and before[0] == 0  # as in SciPy
        roots = []
        for k in np.flatnonzero(crossing & ((after - before) * self.directions[event] >= 0)):
            a, b = times[k], times[k + 1]
            # A function that stays at zero, as a truth value does, has its root where it gets there.
            past = -before[k] if after[k] == 0 and value(b - 1e-6 * (b - a)) == 0 else 0.0
            ends = {a: values[k], b: values[k + 1] or past}
            signed = lambda t, past=past, ends=ends: ends[t] if t in ends else value(t) or past
            if before[k] != 0:
                a = brentq(signed, a, b, xtol=EPSILON * abs(b - a) + TINY, rtol=4 * EPSILON, disp=False)
            roots.append(a)
        return roots

    def _describe(self, piece: Piece, events: Indices, t: Floats) -> Iterator[Occurrence]:
        y = piece.mean(t, 0)
        if piece.process is None:
            delays, stds = np.zeros_like(t), np.full_like(t, math.nan)
        else:
            all_delays = self._delays(piece, events, t, y)
            delays = all_delays[0]
            stds = np.hypot.reduce([delays, *all_delays[1:] / math.sqrt(8), EPSILON * t])
        return map(Occurrence, events.tolist(), t.tolist(), y, delays.tolist(), stds.tolist())

    def _delays(self, piece: Piece, events: Indices, t: Floats, y: Floats) -> Floats:
        """How the error of y, and then eight draws of its spread, move the times: (9, len(t)).

        The error of an event's time is that of its function's value, over the function's rate.
        """
        assert piece.process is not None
        slope, step, d = piece.mean(t, 1), abs(np.diff(piece.t)).max(), y.shape[1]
        error, spread = piece.bars(t)[[ERRORS, SPREADS]] if piece.bars else (0 * y, piece.process.std(t, 0))
        signs = 1.0 - 2 * (np.bitwise_count(np.arange(8)[:, None, None] & np.arange(d)) % 2)  # Hadamard's
        moves = np.concatenate([[error], signs * spread])
        reach = 1e-6 / ((abs(moves) / (abs(y) + step * abs(slope) + TINY)).max(axis=2) + 1e-30)
        dt = np.maximum(1e-6 * step, 1e3 * EPSILON * abs(t))
        moves = np.concatenate([moves * reach[..., None], [dt[:, None] * slope]])
        shifts, own = np.concatenate([0 * reach, [dt]]), (slice(None), np.arange(len(t)), events)
        ahead, behind = (
            self.field.at((t + sign * shifts).ravel(), (y + sign * moves).reshape(-1, d)) for sign in (1, -1)
        )
        changes = (ahead - behind).reshape(*shifts.shape, -1)[own]
        with np.errstate(all="ignore"):  # where the function only touches zero, the step bounds the doubt
            delays = changes[:-1] / reach / (changes[-1] / dt)
        return np.where(np.isnan(delays), 0.0, delays).clip(-step, step)


def resolution(t: float, step: float) -> float:
    """The time after a reset within which the same event cannot be told from its root."""
    return max(1e3 * EPSILON * abs(t), 1e-10 * abs(step))


def _count(terminal: Any) -> float:
    if terminal is None or (
        np.isreal(terminal) and not isinstance(terminal, str) and terminal >= 0 and terminal == int(terminal)
    ):
        return float(terminal or math.inf)
    raise ValueError("The `terminal` attribute of each event must be a boolean or positive integer.")


def _with_dips(value: Any, times: Floats, values: Floats) -> tuple[Floats, Floats]:
    """Add a sample wherever the function may dip through zero and back between two samples."""
    from scipy.optimize import minimize_scalar

    size, same = abs(values), np.sign(values[:-1]) * np.sign(values[1:]) > 0
    padded = np.concatenate([size[2:3], size, size[-3:-2]])
    left, right = padded[:-2], padded[2:]
    low = (size <= left) & (size < right) & (2 * size < np.maximum(left, right))
    for k in np.flatnonzero(low & np.append(True, same) & np.append(same, True))[::-1]:
        a, b, sign = times[max(k - 1, 0)], times[min(k + 1, len(times) - 1)], np.sign(values[k])
        best = minimize_scalar(
            lambda x, a=a, b=b, sign=sign: sign * value(a + x * (b - a)),
            bounds=(0, 1),
            options={"xatol": 1e-8},
        )
        if best.fun < 0:
            t = a + best.x * (b - a)
            place = k + int((t - times[k]) * (b - a) > 0)
            times, values = np.insert(times, place, t), np.insert(values, place, sign * best.fun)
    return times, values
