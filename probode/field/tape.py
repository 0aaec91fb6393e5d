"""The expression graph of a traced function, and its compiled interpreter.

A tape has one row (operation, left, right, run) for each slot. `left` and `right` are slots, and
`run` rows from here on share the operation. Interpreting costs about a nanosecond a slot, so a
new function needs no compilation. `values[k]` holds each slot's k-th Taylor coefficient.
"""

import math

from probode.arrays import Floats, Indices
from probode.compilation import compiled, entry_point, inlined, int64, span, uint64
from probode.lanes import ADD, DIVIDE, MULTIPLY, SQRT, SUBTRACT
from probode.vectors import arithmetic, elementwise

OPERATION, LEFT, RIGHT, RUN = range(4)
ZERO_SLOT, TIME_SLOT, STATE_SLOT = range(3)

GIVEN = 0  # an input or a constant; ADD, SUBTRACT, MULTIPLY and DIVIDE follow
GATE = 5  # right if left else 0; keeps the NaN of a branch not taken out of every derivative
# Piecewise constant. For LOCATE and FETCH, `right` starts a table whose first entry is its length.
LESS, LESS_EQUAL, EQUAL, FLOOR, POWER_SIGN, LOCATE, FETCH = range(6, 13)
# Smooth functions of `left`, from SQRT on; `right` is the slot of their derivative.
EXP, LOG, SIN, COS, TAN, TANH, ARCSIN, ARCCOS, ARCTAN = range(SQRT + 1, 23)
EXPM1, LOG1P, SINH, COSH, ARCSINH, ERF = range(23, 29)
SLOPE_ONLY = 32  # added to the operations that only derivatives need

_STRAIGHT = 1 << 31  # added to a run whose operands each stay in one slot, or move on by one a row
_SHORTEST_STRAIGHT = 6


@entry_point
def assemble(code: Indices, rows: Indices) -> None:
    """Write `rows` (slot, operation, left, right) into `code`, and find its runs."""
    for row in range(len(rows)):
        for column in range(RUN):
            code[rows[row, 0], column] = rows[row, column + 1]
    run, slot = 0, 0  # `run` is the first slot of the one that may be extended
    while slot < len(code):
        length = _straight_length(code, slot)
        if length >= _SHORTEST_STRAIGHT:
            code[slot, RUN] = _STRAIGHT + length
            run = slot = slot + length
        else:
            run = run if code[slot, OPERATION] == code[run, OPERATION] else slot
            slot += 1
            code[run, RUN] = slot - run


@compiled
def _straight_length(code: Indices, first: int) -> int:
    operation = code[first, OPERATION]
    if not (ADD <= operation <= DIVIDE or operation == SQRT) or first + 1 == len(code):
        return 0
    a, b = int64(code[first, LEFT]), int64(code[first, RIGHT])
    a_step, b_step = code[first + 1, LEFT] > a, code[first + 1, RIGHT] > b
    for slot in range(first, len(code)):
        same = code[slot, OPERATION] == operation
        if not (same and code[slot, LEFT] == a and code[slot, RIGHT] == b and max(a, b) < first):
            return slot - first
        a, b = a + a_step, b + b_step
    return len(code) - first


@compiled
def run_values(code: Indices, values: Floats, slopes: bool) -> None:
    """Fill `values`, shape (slots,), from its inputs and constants."""
    slot, end = uint64(0), uint64(len(code))
    while slot < end:
        operation, run = int64(code[slot, OPERATION]), int64(code[slot, RUN])
        if slopes:
            operation &= SLOPE_ONLY - 1
        stop = slot + uint64(run & (_STRAIGHT - 1))
        if run >= _STRAIGHT:
            a, b, following = int64(code[slot, LEFT]), int64(code[slot, RIGHT]), slot + uint64(1)
            left = values, a, code[following, LEFT] - a
            right = left if operation == SQRT else (values, b, code[following, RIGHT] - b)
            elementwise(operation, values, int64(slot), left, right, run - _STRAIGHT)
        elif operation == MULTIPLY:  # a constant operation takes the choice out of the loop
            _run_arithmetic(MULTIPLY, code, values, slot, stop)
        elif operation == ADD:
            _run_arithmetic(ADD, code, values, slot, stop)
        elif operation == SUBTRACT:
            _run_arithmetic(SUBTRACT, code, values, slot, stop)
        elif operation == DIVIDE:
            _run_arithmetic(DIVIDE, code, values, slot, stop)
        elif operation == SQRT:
            _run_arithmetic(SQRT, code, values, slot, stop)
        elif GIVEN < operation < SLOPE_ONLY:
            for i in range(slot, stop):
                values[i] = _apply(operation, values, code[i, LEFT], code[i, RIGHT])
        slot = stop


@inlined
def _run_arithmetic(operation: int, code: Indices, values: Floats, first: int, stop: int) -> None:
    """Most runs have one row, which is spared the set-up of a loop."""
    values[first] = arithmetic(operation, values[code[first, LEFT]], values[code[first, RIGHT]])
    for i in span(first + uint64(1), stop):
        values[i] = arithmetic(operation, values[code[i, LEFT]], values[code[i, RIGHT]])


@compiled
def _apply(operation: int, values: Floats, left: int, right: int) -> float:
    a, b = values[left], values[right]
    if operation == GATE:
        return b if a != 0 else 0.0
    if operation == LESS:
        return 1.0 if a < b else 0.0
    if operation == LESS_EQUAL:
        return 1.0 if a <= b else 0.0
    if operation == EQUAL:
        return 1.0 if a == b else 0.0
    if operation == FLOOR:
        return a // 1.0
    if operation == POWER_SIGN:
        return (-1.0) ** b if a < 0 else 1.0
    if operation == FETCH:
        return values[int(right) + 1 + int(a)]
    if operation == LOCATE:  # how many entries of the sorted table are at most a
        low, high = 0, int(b)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if values[int(right) + 1 + middle] <= a else (low, middle)
        return float(low)
    return _elementary(operation, a)


@compiled
def _elementary(operation: int, a: float) -> float:
    if operation == EXP:
        return math.exp(a)
    if operation == LOG:
        return math.log(a)
    if operation == SIN:
        return math.sin(a)
    if operation == COS:
        return math.cos(a)
    if operation == TAN:
        return math.tan(a)
    if operation == TANH:
        return math.tanh(a)
    if operation == ARCSIN:
        return math.asin(a)
    if operation == ARCCOS:
        return math.acos(a)
    if operation == ARCTAN:
        return math.atan(a)
    if operation == EXPM1:
        return math.expm1(a)
    if operation == LOG1P:
        return math.log1p(a)
    if operation == SINH:
        return math.sinh(a)
    if operation == COSH:
        return math.cosh(a)
    if operation == ARCSINH:
        return math.asinh(a)
    return math.erf(a)


@compiled
def run_taylor(code: Indices, values: Floats, degree: int) -> None:
    """Fill `values[degree]` from its inputs and the lower degrees. Degree 1 is forward mode."""
    k, one = uint64(degree), uint64(1)
    following = uint64(0)
    while following < uint64(len(code)):
        i = following
        operation, a, b = int(code[i, OPERATION]) & (SLOPE_ONLY - 1), code[i, LEFT], code[i, RIGHT]
        following += uint64(code[i, RUN]) if operation == GIVEN else one
        if operation == GIVEN:
            continue
        total = 0.0
        if operation == MULTIPLY:
            total = values[0, a] * values[k, b] + values[k, a] * values[0, b]
            for j in range(one, k):
                total += values[j, a] * values[k - j, b]
        elif operation == ADD:
            total = values[k, a] + values[k, b]
        elif operation == SUBTRACT:
            total = values[k, a] - values[k, b]
        elif operation == DIVIDE:
            for j in range(k):
                total += values[j, i] * values[k - j, b]
            total = (values[k, a] - total) / values[0, b]
        elif operation == GATE:
            total = values[k, b] if values[0, a] != 0 else 0.0
        elif operation >= SQRT:
            for j in range(one, k + one):
                if values[j, a] != 0:  # an infinite slope matters only where the argument moves
                    total += j * values[j, a] * values[k - j, b]
            total /= degree
        values[k, i] = total
