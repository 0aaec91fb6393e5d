"""Build a tape, a scalar or a whole array at a time."""

from typing import Any, NoReturn

import numpy as np

from probode.arrays import Floats, Indices
from probode.field import tape

Slots = Any  # one slot as an int, or an array of them

MAX_SLOTS = 8_000_000
MAX_SCALAR_OPERATIONS = 200_000


class Untraceable(BaseException):
    """The function does something that a tape cannot hold.

    Not an `Exception`, so that a user's `except Exception` does not take it for their own.
    """


class Guard(Exception):
    """The function would raise an exception of its own on this path."""


class Recorder:
    def __init__(self, inputs: int) -> None:
        self.size = tape.STATE_SLOT + inputs
        self.flag = 0  # SLOPE_ONLY while a derivative is being recorded
        self.refusal: str | None = None
        self.has_switches = False  # whether a comparison was recorded
        self.wants_buffers = False  # whether a symbol was to be stored in an array of numbers
        self.formatted = False  # whether a symbol was put into text on the present path
        self.decisions: list[bool] = []  # what each `if` on the present path is told
        self.conditions: list[int] = []
        self._rows: list[int] = []
        self._blocks: list[tuple[int, Indices]] = []
        self._constants: dict[float, int] = {}
        self._tables: list[tuple[int, Floats]] = []
        self._slopes: list[tuple[Slots, Slots]] = []

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise Untraceable(reason)

    def constant(self, value: float) -> int:
        slot = self._constants.get(value)
        if slot is None:
            slot = self._constants[value] = self.emit(tape.GIVEN, 0, 0)
        return slot

    def constants(self, values: Floats) -> Indices:
        slots = self.emit(tape.GIVEN, np.zeros(values.shape, np.intp), 0)
        self._tables.append((self.size - values.size, values.flatten()))
        return slots

    def table(self, values: Floats) -> int:
        """The slot that starts a table for LOCATE or FETCH."""
        return int(self.constants(np.concatenate([[len(values)], values]))[0])

    def emit(self, operation: int, left: Slots, right: Slots) -> Slots:
        """Record `operation` on slots that broadcast, and return the slots of the result."""
        first = self.size
        if type(left) is int and type(right) is int:
            if len(self._rows) > 4 * MAX_SCALAR_OPERATIONS:
                self.refuse(f"it does over {MAX_SCALAR_OPERATIONS} scalar operations")
            self._rows += (first, operation + self.flag, left, right)
            self.size = first + 1
            return first
        left, right = np.asarray(left), np.asarray(right)
        if left.size == right.size == 1:  # as for a scalar equation; a row costs less than a block
            return np.array(self.emit(operation, left.item(), right.item()), ndmin=max(left.ndim, right.ndim))
        both = np.broadcast(left, right)
        if first + both.size > MAX_SLOTS:
            self.refuse(f"it computes over {MAX_SLOTS} values")
        block = np.empty((*both.shape, 4), np.uint32)
        block[..., tape.OPERATION] = operation + self.flag
        block[..., tape.LEFT], block[..., tape.RIGHT] = left, right
        self._blocks.append((first, block.reshape(-1, 4)))
        self.size = first + both.size
        return np.arange(first, self.size).reshape(both.shape)

    def set_slope(self, result: Slots, slope: Slots) -> None:
        """Say where the derivative of a smooth function lies; it may depend on the result."""
        self._slopes.append((result, slope))

    def decide(self, condition: int) -> bool:
        """The answer to an `if`: as prescribed for this path, and True beyond that."""
        self.conditions.append(condition)
        if len(self.conditions) > len(self.decisions):
            if len(self.decisions) == 64:
                self.refuse("it loops on a condition that depends on t or y")
            self.decisions.append(True)
        return self.decisions[len(self.conditions) - 1]

    def finish(self) -> tuple[Indices, Floats]:
        """The tape's code, and the values of its slots with the constants filled in."""
        code, values = np.zeros((self.size, 4), np.uint32), np.zeros(self.size)
        for first, block in self._blocks:
            code[first : first + len(block)] = block
        tape.assemble(code, np.array(self._rows, np.uint32).reshape(-1, 4))
        for result, slope in self._slopes:
            code[result, tape.RIGHT] = slope
        for value, slot in self._constants.items():
            values[slot] = value
        for first, table in self._tables:
            values[first : first + len(table)] = table
        return code, values
