"""Run a tape forward and in reverse for many rows of a batch at once, with vector instructions."""

import math
from collections.abc import Callable

import numpy as np

from probode.arrays import Floats, Indices
from probode.compilation import entry_point, inlined, span, vectorised
from probode.field import tape
from probode.field.tape import ADD, DIVIDE, GATE, MULTIPLY, SLOPE_ONLY, STATE_SLOT, SUBTRACT, run_values
from probode.field.tracing import Trace

_LANES = 32  # rows at a time; more would push a network's slots out of the cache
_EXPM1_SERIES = tuple(1 / math.factorial(k) for k in range(11, 0, -1))


def _aligned(shape: tuple[int, int]) -> Floats:
    """Zeros that start on a cache line, so that no vector straddles two."""
    storage = np.zeros(math.prod(shape) + 8)
    return storage[-storage.ctypes.data % 64 // 8 :][: math.prod(shape)].reshape(shape)


class Rows:
    """The function that applies `trace` to each of `count` rows; `slots` hold its parameters."""

    def __init__(self, trace: Trace, slots: Indices, count: int) -> None:
        lanes = min(count, _LANES)
        self._shape, self._slots = (count, len(trace.outputs)), slots
        values, self._bars = _aligned((len(trace.code), lanes)), _aligned((len(trace.code), lanes))
        values[:] = trace.values[:, None]
        # Rare operations go to the interpreter, on a tape that holds two operands and a result for each lane.
        single = np.zeros((3 * lanes, 4), np.uint32)
        single[0, tape.RUN], single[2 * lanes, tape.RUN] = 2 * lanes, lanes
        single[2 * lanes :, [tape.LEFT, tape.RIGHT]] = np.arange(2 * lanes).reshape(2, lanes).T
        self._arrays = trace.code, trace.outputs, values, single, np.zeros(3 * lanes)

    def __call__(self, t: float, y: Floats) -> Floats:
        out = np.empty(len(y))
        _evaluate(*self._arrays, float(t), y, out)
        return out

    def at(self, times: Floats, states: Floats) -> Floats:
        return np.array([self(t, y) for t, y in zip(times, states)])

    def linearize(self, t: float, y: Floats) -> Callable[[Floats, bool], Floats]:
        """As `TorchField.linearize`."""

        def pull_back(v: Floats, with_parameters: bool) -> Floats:
            out = np.zeros(len(y) + len(self._slots))
            _pull_back(*self._arrays, float(t), y, v, self._bars, self._slots, out)
            return out if with_parameters else out[: len(y)]

        return pull_back


@entry_point
def _evaluate(
    code: Indices,
    outputs: Indices,
    values: Floats,
    single: Indices,
    scratch: Floats,
    t: float,
    y: Floats,
    out: Floats,
) -> None:
    d, lanes = len(outputs), values.shape[1]
    for first in range(0, len(y), d * lanes):
        _forward(code, values, single, scratch, t, y[first:], d, False)
        for lane in range(min(lanes, (len(y) - first) // d)):
            for j in range(d):
                out[first + lane * d + j] = values[outputs[j], lane]


@entry_point
def _pull_back(
    code: Indices,
    outputs: Indices,
    values: Floats,
    single: Indices,
    scratch: Floats,
    t: float,
    y: Floats,
    v: Floats,
    bars: Floats,
    slots: Indices,
    out: Floats,
) -> None:
    """The `bars` of y, of the parameters and of all results are zero before and after."""
    d, lanes = len(outputs), values.shape[1]
    for first in range(0, len(y), d * lanes):
        _forward(code, values, single, scratch, t, y[first:], d, True)
        count = min(lanes, (len(y) - first) // d)
        for lane in range(count):
            for j in range(d):
                bars[outputs[j], lane] += v[first + lane * d + j]
        _reverse(code, values, bars)
        for lane in range(count):
            for j in range(d):
                out[first + lane * d + j], bars[STATE_SLOT + j, lane] = bars[STATE_SLOT + j, lane], 0.0
    _drain(bars, slots, out[len(y) :])


@vectorised
def _drain(bars: Floats, slots: Indices, out: Floats) -> None:
    for k in range(len(slots)):
        bar, total = bars[slots[k]], 0.0
        for lane in span(0, len(bar)):
            total += bar[lane]
            bar[lane] = 0.0
        out[k] = total


@vectorised
def _forward(
    code: Indices, values: Floats, single: Indices, scratch: Floats, t: float, y: Floats, d: int, slopes: bool
) -> None:
    width = values.shape[1]
    for lane in range(width):
        values[tape.TIME_SLOT, lane] = t
        for j in range(d):  # spare lanes repeat the last row
            values[STATE_SLOT + j, lane] = y[min(lane * d, len(y) - d) + j]
    for i in span(0, len(code)):
        operation = code[i, tape.OPERATION] % SLOPE_ONLY if slopes else code[i, tape.OPERATION]
        if operation == tape.GIVEN or operation >= SLOPE_ONLY:
            continue
        out, a, b = values[i], values[code[i, tape.LEFT]], values[code[i, tape.RIGHT]]
        if operation == MULTIPLY:
            for k in span(0, width):
                out[k] = a[k] * b[k]
        elif operation == ADD:
            for k in span(0, width):
                out[k] = a[k] + b[k]
        elif operation == SUBTRACT:
            for k in span(0, width):
                out[k] = a[k] - b[k]
        elif operation == GATE:
            for k in span(0, width):
                chosen = b[k]
                out[k] = chosen if a[k] != 0 else 0.0
        elif operation == tape.TANH:
            for k in span(0, width):
                out[k] = _tanh(a[k])
        else:
            single[2 * width, tape.OPERATION] = operation
            for k in range(width):
                scratch[k], scratch[width + k] = a[k], b[k]
            run_values(single, scratch, False)
            for k in range(width):
                out[k] = scratch[2 * width + k]


@inlined
def _tanh(x: float) -> float:
    """The C library would not vectorise. This doubles u in e = exp(u) - 1, by e (e + 2)."""
    u, e = (20.0 if x > 20 else -20.0 if x < -20 else x) / 128, 0.0
    for coefficient in _EXPM1_SERIES:
        e = (e + coefficient) * u
    for _ in range(8):
        e *= e + 2
    return e / (e + 2)


@vectorised
def _reverse(code: Indices, values: Floats, bars: Floats) -> None:
    """A zero bar adds nothing, even where the slope is infinite or the branch was not taken."""
    width = values.shape[1]
    for i in range(len(code) - 1, 0, -1):
        operation, left, right = code[i, tape.OPERATION], code[i, tape.LEFT], code[i, tape.RIGHT]
        if operation == tape.GIVEN or operation >= SLOPE_ONLY:
            continue
        bar, a, b, to_a, to_b = bars[i], values[left], values[right], bars[left], bars[right]
        if operation in (ADD, SUBTRACT):
            sign = 1.0 if operation == ADD else -1.0
            for k in span(0, width):
                weight, bar[k] = bar[k], 0.0
                to_a[k] += weight
                to_b[k] += sign * weight
        elif operation == MULTIPLY:
            for k in span(0, width):
                weight, bar[k] = bar[k], 0.0
                to_a[k] += _times(weight, b[k])
                to_b[k] += _times(weight, a[k])
        elif operation >= tape.SQRT:
            for k in span(0, width):
                weight, bar[k] = bar[k], 0.0
                to_a[k] += _times(weight, b[k])
        elif operation == DIVIDE:
            for k in span(0, width):
                weight, bar[k] = _times(bar[k], 1 / b[k]), 0.0
                to_a[k] += weight
                to_b[k] -= _times(weight, values[i, k])
        else:  # a gate, or piecewise constant
            for k in span(0, width):
                weight, bar[k] = bar[k], 0.0
                to_b[k] += weight * (operation == GATE and a[k] != 0)


@inlined
def _times(weight: float, slope: float) -> float:
    return weight * slope if weight != 0 else 0.0
