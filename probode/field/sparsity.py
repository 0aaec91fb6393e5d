"""Where a Jacobian has entries, and how to store and factorise it as a band."""

from functools import cache
from typing import Any

import numpy as np

from probode.arrays import Indices
from probode.field import tape
from probode.field.evaluation import Field, Jacobian
from probode.linalg import Banded

DENSE_SIZE = 28  # up to here, finding the sparsity costs more than it saves
_MAX_ENTRIES = 30_000_000
_MAX_FACTORISATION = 5e9  # multiplications


class TooLarge(ValueError):
    """The Jacobian is too large to factorise."""


class Pattern:
    """The entries (rows, columns) of an n by n matrix, and a `place` for each index that makes it a band."""

    def __init__(self, rows: Indices, columns: Indices, place: Indices) -> None:
        n, offsets = len(place), place[rows] - place[columns]
        self.lower = int(offsets.max(initial=0))
        self.upper = self.lower - int(offsets.min(initial=0))
        self.stride = min(self.lower + self.upper, n)
        self.operations = n * self.lower * min(self.upper, n / 3)
        if n * self.stride > _MAX_ENTRIES or self.operations > _MAX_FACTORISATION:
            raise TooLarge(
                f"the Jacobian of {n} equations, with bandwidth {self.lower}, is too large to factorise"
            )
        colours = place[columns] % (self.upper + 1)
        order = np.argsort(colours, kind="stable")
        self.rows, self.columns = rows[order].astype(np.uint32), columns[order].astype(np.uint32)
        self.colour_ends = np.cumsum(np.bincount(colours)).astype(np.uint32)
        self.place = place.astype(np.uint32)
        self.identity = (self.rows == self.columns).astype(float)

    def entries_of(self, matrix: Any) -> Any:
        """The entries of a dense or sparse matrix on this pattern."""
        matrix = matrix.tocsr() if hasattr(matrix, "tocsr") else matrix
        return np.ravel(matrix[self.rows.view(np.int32), self.columns.view(np.int32)])

    def jacobian(self, mass: Any = None) -> Jacobian:
        masses = self.identity if mass is None else self.entries_of(mass)
        entries, work = np.zeros(len(masses)), np.zeros((2, len(self.place)))
        return Jacobian(self.rows, self.columns, self.colour_ends, entries, masses, mass is not None, work)

    def matrix(self, dtype: Any) -> Banded:
        n = len(self.place)
        storage = np.zeros(n * (self.stride + 2), dtype), np.zeros(n, dtype)
        return Banded(*storage, self.place, np.zeros(n, np.uint32), self.lower, self.upper, self.stride)


@cache
def full_pattern(n: int) -> Pattern:
    rows, columns = np.indices((n, n)).reshape(2, n * n)
    return Pattern(rows, columns, np.arange(n))


@cache
def no_jacobian() -> tuple[Jacobian, Banded]:
    """Empty stand-ins for the compiled loops, where a method uses no Jacobian."""
    return full_pattern(0).jacobian(), full_pattern(0).matrix(float)


def banded_pattern(n: int, *entries: Indices) -> Pattern:
    """The diagonal and `entries`, each numbered n row + column, in the better of two orderings."""
    place = np.arange(n)
    rows, columns = np.divmod(_distinct(np.concatenate([place * (n + 1), *entries])), n)
    if n * np.ptp(rows - columns) > 2 * len(rows):  # most of the band is empty
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        graph = csr_array((np.ones(len(rows), bool), columns, rows.searchsorted(np.arange(n + 1))), (n, n))
        reordered = np.argsort(reverse_cuthill_mckee(graph))
        place = min(place, reordered, key=lambda place: np.ptp(place[rows] - place[columns]))
    return Pattern(rows, columns, place)


def nonzero_entries(matrix: Any) -> Indices:
    """Of a dense or sparse matrix."""
    return np.ravel_multi_index(matrix.nonzero(), matrix.shape)


def traced_dependence(field: Field) -> Indices:
    """The entries at which an output depends smoothly on a component of y, by walking back along the tape."""
    operation, n, size = field.code[:, tape.OPERATION], len(field.outputs), len(field.code)
    arithmetic = (operation >= tape.ADD) & (operation <= tape.DIVIDE)
    smooth = (operation >= tape.SQRT) & (operation < tape.SLOPE_ONLY)
    followed = np.column_stack([arithmetic | smooth, arithmetic | (operation == tape.GATE)])
    operands = np.where(followed, field.code[:, tape.LEFT : tape.RIGHT + 1], tape.ZERO_SLOT)
    rows, slots, found, count = np.arange(n), field.outputs.astype(np.intp), [], 0
    while len(slots):
        is_state = (slots >= tape.STATE_SLOT) & (slots < tape.STATE_SLOT + n)
        found.append((n * rows + slots - tape.STATE_SLOT)[is_state])
        sources = operands[slots]
        rows, slots = np.divmod(_distinct((size * rows[:, None] + sources)[sources != tape.ZERO_SLOT]), size)
        count += len(found[-1])
        check_entries(count + len(slots))
    return np.concatenate(found)


def _distinct(numbers: Indices) -> Indices:
    """`np.unique`, by a sort that gains from the order that is there already."""
    numbers = np.sort(numbers, kind="stable")
    return np.concatenate([numbers[:1], numbers[1:][numbers[1:] != numbers[:-1]]])


def check_entries(count: int) -> None:
    if count > _MAX_ENTRIES:
        raise TooLarge(f"the Jacobian has over {_MAX_ENTRIES} entries")
