"""A user's function, ready for the compiled loops: traced where that is possible, called otherwise."""

import math
from typing import Any

import numpy as np

from probode.arrays import EPSILON, Floats, as_numbers, fields_of, record
from probode.field.evaluation import FIELD_STATE, Field, evaluate_points
from probode.field.recorder import Untraceable
from probode.field.tape import LEFT, RIGHT, STATE_SLOT, TIME_SLOT
from probode.field.tracing import Convention, trace

MAX_DEGREE = 9
_FLOAT = np.dtype(float)


def call_plainly(fun: Any, args: tuple[Any, ...], t: Any, y: Any) -> Any:
    return fun(t, y, *args)


class VectorField:
    """(t, y) -> call(fun, args, t, y), checked at its first point (t, y).

    Attributes: `compiled` goes to compiled code; `reason` says why the function is called from
    the loop, and is None if it is traced; `size` is the length of the result. With `guards`, a
    function that raises in some branch is traced too: it is NaN there, and `has_guards` is set.
    """

    def __init__(
        self,
        call: Convention,
        fun: Any,
        args: tuple[Any, ...],
        t: float,
        y: Floats,
        *,
        size: int,
        reason: str | None = None,
        name: str = "fun",
        guards: bool = False,
    ) -> None:
        self._call, self._fun, self._args = call, fun, args
        self.inputs, self.size, self.name = len(y), size, name
        self.reason: str | None = None
        self.precision, self._allows_guards = EPSILON, guards
        self.has_switches = self.has_guards = False
        first = self.call_user(t, y)
        self._state = record(FIELD_STATE, earliest=-np.inf, latest=np.inf, difference=self.precision**0.5)
        self.state = fields_of(self._state)
        if reason := reason or self._trace() or self._disagreement(t, y, first):
            self.distrust(reason)

    def __call__(self, t: float, y: Floats) -> Floats:
        return self.at(np.array([t], float), y[None])[0]

    def at(self, times: Floats, states: Floats) -> Floats:
        """Values at `times` (n,) and `states` (n, d), shape (n, size)."""
        out = np.empty((len(times), self.size))
        evaluate_points(self.compiled, times, np.ascontiguousarray(states), out)
        return out

    def linearize(self, t: float, y: Floats, scale: Floats) -> tuple[Floats, Floats]:
        """The value and the Jacobian (size, d), by central differences. `scale` is the tolerance on y."""
        steps = 1e-5 * abs(y) + 1e-2 * scale
        values = self.at(np.full(2 * len(y) + 1, t), y + np.vstack([0 * y, np.diag(steps), -np.diag(steps)]))
        return values[0], (values[1 : len(y) + 1] - values[len(y) + 1 :]).T / (2 * steps)

    def call_user(self, t: float, y: Floats) -> Floats:
        return self._checked(self._call(self._fun, self._args, t, y.copy()))

    def confine(self, a: float, b: float) -> None:
        """Evaluate only at times between a and b."""
        self.state.earliest, self.state.latest = (a, b) if a < b else (b, a)

    def audit(self, points: list[tuple[float, Floats]]) -> str | None:
        """Why the trace cannot be trusted at one of `points`; None if it can, or if there is none."""
        self.confine(-np.inf, np.inf)
        for t, y in points if self.reason is None else ():
            if reason := self._disagreement(t, y, self.call_user(t, y)):
                return reason
        return None

    def _disagreement(self, t: float, y: Floats, actual: Floats) -> str | None:
        traced = self(t, y)
        if traced.tobytes() == actual.tobytes():
            return None
        with np.errstate(invalid="ignore"):
            miss = abs(traced - actual) - 1e-12 * abs(actual)
            if not (miss <= 0).all():  # allow for cancellation, and for NaN on both sides
                nudges = 1 + 1e-11 * np.sin(np.outer([1, 2, 3], np.arange(1, len(y) + 1) ** 2))
                miss -= abs(self.at(np.full(3, t + 1e-12 * (abs(t) or 1e-2)), y * nudges) - traced).max(
                    axis=0
                )
                miss[~np.isfinite(traced) & ~np.isfinite(actual)] = 0
        return None if (miss <= 0).all() else f"its trace gives other values than it does, at t = {t:g}"

    def _checked(self, result: Any) -> Floats:
        if type(result) is np.ndarray and result.dtype is _FLOAT and result.shape == (self.size,):
            return result
        values = as_numbers(result, f"{self.name}(t, y)")
        if values.dtype.kind == "c":
            raise TypeError(
                f"`{self.name}` returned complex values; for a complex problem pass a complex `y0`"
            )
        if values.size != self.size or values.size != max(values.shape, default=1):
            raise ValueError(f"`{self.name}` must return shape ({self.size},), but returned {values.shape}")
        if np.asarray(result).dtype == np.float32:
            self.precision = float(np.finfo(np.float32).eps)
        return values.ravel()

    def _trace(self) -> str | None:
        try:
            recorded = trace(self._call, self._fun, self._args, self.inputs)
        except Untraceable as refusal:
            return str(refusal)
        code, constants, outputs, self.has_switches, self.has_guards = recorded
        if self.has_guards and not self._allows_guards:
            return "it raises an exception in some branch"
        if len(outputs) != self.size:
            return "on symbols it returned another shape"
        self.state.may_pulse = self.has_switches and TIME_SLOT in code[:, LEFT : RIGHT + 1]
        values = np.zeros((MAX_DEGREE + 1, len(code)))
        values[0] = constants
        self.compiled = Field(code, values, outputs, self._state)
        return None

    def distrust(self, reason: str) -> None:
        """From now on, call the function from the loop."""
        self.has_switches = self.has_guards = self.state.may_pulse = False
        self.reason, end = reason, STATE_SLOT + self.inputs
        values = np.zeros((1, end + self.size))
        slots, y, out, shape = values[0], values[0, STATE_SLOT:end], values[0, end:], (self.size,)
        call, fun, args, asarray = self._call, self._fun, self._args, np.asarray

        def callback() -> None:
            result = asarray(call(fun, args, slots.item(TIME_SLOT), y.copy()))
            out[:] = result if result.dtype is _FLOAT and result.shape == shape else self._checked(result)

        self._callback, self.state.callback = callback, id(callback)
        outputs = np.arange(end, end + self.size, dtype=np.uint32)
        self.compiled = Field(np.zeros((0, 4), np.uint32), values, outputs, self._state)


def spectral_radius(field: VectorField, t: float, y: Floats, scale: Floats) -> float:
    """The largest rate of the linearized flow at (t, y), roughly, by power iteration."""
    f, v, growths = field(t, y), np.cos(np.arange(len(y)) ** 2.0), []
    step = 1e-2 * scale + math.sqrt(field.precision) * abs(y)
    for _ in range(6):
        with np.errstate(all="ignore"):
            v = (field(t, y + v * step) - f) / step
            growths.append(float(abs(v).max()))
            if not 0 < growths[-1] < np.inf:
                return 0.0
            v /= growths[-1]
    return math.sqrt(growths[-1]) * math.sqrt(growths[-2])
