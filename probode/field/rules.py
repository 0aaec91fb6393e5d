"""NumPy's elementwise functions on symbols, each written in the few operations that a tape has."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from probode.field import tape
from probode.field.recorder import Recorder
from probode.field.symbols import SEQUENCES, Symbol, condition, is_boolean, slots_of, symbol

RULES = Symbol.rules
_NUMBERS: Any = (int, float, np.integer, np.floating)


def recorder_in(values: Any) -> Recorder | None:
    """The recorder of the first symbol in nested sequences."""
    for value in values:
        if isinstance(value, Symbol):
            return value.recorder
        if isinstance(value, SEQUENCES) and (found := recorder_in(value)):
            return found
        if isinstance(value, np.ndarray) and value.dtype.kind == "O" and (found := recorder_in(value.flat)):
            return found
    return None


def lift(*values: Any) -> list[Any]:
    """`values`, of which one at least holds a symbol, all as symbols."""
    recorder = recorder_in(values)
    assert recorder is not None
    return [v if isinstance(v, Symbol) else symbol(recorder, slots_of(recorder, v)) for v in values]


def _record(operation: int, left: Any, right: Any = 0.0) -> Any:
    left, right = lift(left, right)
    return symbol(left.recorder, left.recorder.emit(operation, left.slots, right.slots))


def _smooth(operation: int, slope: Callable[[Any, Any], Any], x: Symbol) -> Any:
    """Record y = g(x), and its derivative `slope(x, y)`."""
    recorder = x.recorder
    y = symbol(recorder, recorder.emit(operation, x.slots, tape.ZERO_SLOT))
    flag, recorder.flag = recorder.flag, tape.SLOPE_ONLY
    recorder.set_slope(y.slots, slope(x, y).slots)
    recorder.flag = flag
    return y


def _paired(operation: int, partner: int, sign: float, partner_sign: float, x: Symbol) -> Any:
    """Record one of two functions that are each other's derivative, up to a sign."""
    return _smooth(operation, lambda x, y: sign * _smooth(partner, lambda *_: partner_sign * y, x), x)


def where(test: Any, a: Any, b: Any) -> Any:
    kind = condition if is_boolean(a) and is_boolean(b) else symbol
    test, a, b = lift(test, a, b)
    return kind(test.recorder, (_record(tape.GATE, test, a) + _record(tape.GATE, test == 0, b)).slots)


def _power(x: Any, p: Any) -> Any:
    if isinstance(p, _NUMBERS) and abs(p) <= 64 and 2 * p % 1 == 0:
        if p < 0:
            return 1 / _power(x, -p)
        if p <= 1:
            return np.ones_like(x) if p == 0 else +x if p == 1 else np.sqrt(x)
        if p % 2:
            return x * _power(x, p - 1)
        root = _power(x, p / 2) if p > 2 else x
        return root * root
    if isinstance(p, np.ndarray) and p.dtype != object and np.isin(p, range(9)).all():
        # As in mass-action kinetics. Products keep their derivatives at zero; a logarithm would not.
        powers = [_power(x, k).slots for k in range(int(p.max()) + 1)]
        return symbol(x.recorder, np.choose(p.astype(int), powers))
    x, p = lift(x, p)
    return _record(tape.POWER_SIGN, x, p) * np.exp(_record(tape.GATE, p, p * np.log(abs(x))))


def _extreme(beats: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """The maximum or minimum, which is NaN if either is."""
    a, b = (b, a) if isinstance(a, _NUMBERS) else (a, b)
    if isinstance(b, _NUMBERS) and b == b:
        return where(beats(b, a), b, a)
    a, b = lift(a, b)
    return where(beats(b, a) | (b != b), b, a)


def _nan_of(x: Any) -> Any:
    return _record(tape.GATE, x != x, x)


def _round(x: Any, decimals: int = 0) -> Any:
    scaled = x * 10.0**decimals
    up = np.floor(scaled + 0.5)
    return (up - (up - scaled == 0.5) * (up % 2)) / 10.0**decimals  # halves go to the even side


def _expit(x: Any) -> Any:
    small = np.exp(-abs(x))  # cannot overflow
    return where(x < 0, small, 1.0) / (1 + small)


def _sinc(x: Any) -> Any:
    u = np.pi * x
    series = np.polyval([(-1) ** k / math.factorial(2 * k + 1) for k in range(8, -1, -1)], u * u)
    return where(abs(u) < 1, series, np.sin(u) / u)


def _nan_to_num(x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    largest = np.finfo(float).max
    x = where(x == np.inf, largest if posinf is None else posinf, x)
    return where(x != x, nan, where(x == -np.inf, -largest if neginf is None else neginf, x))


def _clip(x: Any, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None) -> Any:
    for bound, limit in ((min, np.maximum), (a_min, np.maximum), (max, np.minimum), (a_max, np.minimum)):
        x = x if bound is None else limit(x, bound)
    return x


def _arctan2(y: Any, x: Any) -> Any:
    half_turn = np.pi - 2 * np.pi * (y < 0)
    flat = np.arctan(y / where(x == 0, 1.0, x)) + (x < 0) * half_turn
    return where(abs(y) <= abs(x), flat, half_turn / 2 - np.arctan(x / y))


def _truth(x: Any) -> Any:
    return x if is_boolean(x) else x != 0


def _commuted(method: str, a: Any, b: Any) -> Any:
    """Let the symbol see its partner as it is: with truth values, sums and products are logic."""
    return getattr(a, method)(b) if isinstance(a, Symbol) else getattr(lift(b, a)[0], method)(a)


def _on_symbols(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *inputs: function(*lift(*inputs))


_ELEMENTWISE: dict[Any, Callable[..., Any]] = {
    np.subtract: operator.sub,
    np.divide: operator.truediv,
    np.negative: operator.neg,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.not_equal: lambda a, b: (a == b) == 0,
    np.logical_not: lambda a: a == 0,
    np.invert: lambda a: a == 0,
    np.logical_and: lambda a, b: _truth(a) * _truth(b),
    np.logical_or: lambda a, b: _record(tape.ADD, _truth(a), _truth(b)) > 0,
    np.logical_xor: lambda a, b: _truth(a) != _truth(b),
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.isnan: lambda x: x != x,
    np.isinf: lambda x: abs(x) == np.inf,
    np.isfinite: lambda x: x - x == 0,
    np.fmax: lambda a, b: where((a < b) | (a != a), b, a),
    np.fmin: lambda a, b: where((b < a) | (a != a), b, a),
    np.logaddexp: lambda a, b: where(a < b, b + np.log1p(np.exp(a - b)), a + np.log1p(np.exp(b - a))),
    np.rint: _round,
    np.absolute: lambda x: x * (1 - 2 * (x < 0)),
    np.fabs: abs,
    np.sign: lambda x: (x > 0) - (x < 0) + _nan_of(x),
    np.copysign: lambda a, b: abs(a) * (1 - 2 * (b < 0)),
    np.heaviside: lambda x, at_zero: (x > 0) + (x == 0) * (1.0 * at_zero) + _nan_of(x),
    np.floor: partial(_record, tape.FLOOR),
    np.ceil: lambda x: -np.floor(-x),
    np.trunc: lambda x: np.sign(x) * np.floor(abs(x)),
    np.floor_divide: lambda a, b: np.floor(a / b),
    np.remainder: lambda a, b: a - b * np.floor(a / b),
    np.fmod: lambda a, b: a - b * np.trunc(a / b),
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
    np.hypot: lambda a, b: np.sqrt(a * a + b * b),
    np.arctan2: _arctan2,
}

RULES.update({function: _on_symbols(rule) for function, rule in _ELEMENTWISE.items()})
RULES.update(
    {
        np.add: partial(_commuted, "__add__"),
        np.multiply: partial(_commuted, "__mul__"),
        np.maximum: partial(_extreme, operator.gt),
        np.minimum: partial(_extreme, operator.lt),
        np.sqrt: partial(_smooth, tape.SQRT, lambda x, y: 0.5 / y),
        np.exp: partial(_smooth, tape.EXP, lambda x, y: y),
        np.expm1: partial(_smooth, tape.EXPM1, lambda x, y: y + 1),
        np.log: partial(_smooth, tape.LOG, lambda x, y: 1 / x),
        np.log1p: partial(_smooth, tape.LOG1P, lambda x, y: 1 / (1 + x)),
        np.sin: partial(_paired, tape.SIN, tape.COS, 1.0, -1.0),
        np.cos: partial(_paired, tape.COS, tape.SIN, -1.0, 1.0),
        np.sinh: partial(_paired, tape.SINH, tape.COSH, 1.0, 1.0),
        np.cosh: partial(_paired, tape.COSH, tape.SINH, 1.0, 1.0),
        np.tan: partial(_smooth, tape.TAN, lambda x, y: 1 + y * y),
        np.tanh: partial(_smooth, tape.TANH, lambda x, y: 1 - y * y),
        np.arcsin: partial(_smooth, tape.ARCSIN, lambda x, y: (1 - x * x) ** -0.5),
        np.arccos: partial(_smooth, tape.ARCCOS, lambda x, y: -((1 - x * x) ** -0.5)),
        np.arctan: partial(_smooth, tape.ARCTAN, lambda x, y: 1 / (1 + x * x)),
        np.arcsinh: partial(_smooth, tape.ARCSINH, lambda x, y: (1 + x * x) ** -0.5),
        math.erf: partial(_smooth, tape.ERF, lambda x, y: 2 / math.sqrt(math.pi) * np.exp(-x * x)),
        np.arctanh: lambda x: (np.log1p(x) - np.log1p(-x)) / 2,
        np.arccosh: lambda x: np.log(x + np.sqrt((x - 1) * (x + 1))),
        np.sinc: _sinc,
        np.round: _round,
        np.around: _round,
        np.nan_to_num: _nan_to_num,
        np.isclose: lambda a, b, rtol=1e-5, atol=1e-8: np.abs(np.subtract(a, b)) <= atol + rtol * np.abs(b),
        # SciPy's ufuncs go by name, which spares importing them.
        "expit": _expit,
        "logit": lambda x: np.log(x / (1 - x)),
        "erf": lambda x: RULES[math.erf](x),
        np.log10: lambda x: np.log(x) / math.log(10),
        np.log2: lambda x: np.log(x) / math.log(2),
        np.exp2: lambda x: np.exp(x * math.log(2)),
        np.cbrt: lambda x: np.sign(x) * abs(x) ** (1 / 3),
        np.deg2rad: lambda x: x * (math.pi / 180),
        np.radians: lambda x: x * (math.pi / 180),
        np.rad2deg: lambda x: x * (180 / math.pi),
        np.degrees: lambda x: x * (180 / math.pi),
        np.conjugate: operator.pos,
        np.positive: operator.pos,
        np.real: lambda x: x,
        np.power: _power,
        np.float_power: _power,
        np.where: where,
        np.select: lambda conditions, choices, default=0.0: reduce(
            lambda rest, case: np.where(case[0], case[1], rest),
            reversed(list(zip(conditions, choices))),
            default,
        ),
        np.clip: _clip,
        np.polyval: lambda p, x: reduce(lambda total, coefficient: total * x + coefficient, p, 0 * x),
    }
)
