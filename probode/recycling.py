"""Arrays that are used again, since fresh pages cost as much as a solve's arithmetic on them."""

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import numpy as np

from probode.arrays import Floats

_SMALLEST, _LARGEST = 2**14, 2**20  # numbers; so at most 50 MB lie idle here, and 70 MB on the shelves
_idle: defaultdict[int, deque[memoryview]] = defaultdict(lambda: deque(maxlen=3))


def aligned(*shape: int) -> Floats:
    """Like `np.empty`, but starting on a cache line, so that vectors do not straddle two."""
    storage = np.empty(math.prod(shape) + 7)
    return storage[-storage.ctypes.data % 64 // 8 :][: math.prod(shape)].reshape(shape)


def empty(*shape: int) -> Floats:
    """Like `np.empty`. The memory returns to the pool when the last view of it has gone."""
    size = math.prod(shape)
    if not _SMALLEST < size <= _LARGEST:
        return np.empty(shape)
    capacity = 1 << (size - 1).bit_length()
    try:
        memory = _idle[capacity].pop()
    except IndexError:
        memory = aligned(capacity).data
    array = np.frombuffer(memory, float, size)
    weakref.finalize(array, _idle[capacity].append, memory)
    return array.reshape(shape)


class Loan:
    """`arrays` is `make(*key)`, in nested tuples. Once the loan has gone, they pass to the next."""

    _shelf: deque[Any] | None = None

    def __init__(self, make: Callable[..., Any], *key: Hashable) -> None:
        shelf = _shelf(make, key)
        try:
            self.arrays = shelf.pop()
        except IndexError:
            self.arrays = make(*key)
            if _numbers(self.arrays) > _LARGEST:
                return
        self._shelf = shelf

    def __del__(self) -> None:
        if self._shelf is not None:
            self._shelf.append(self.arrays)


@lru_cache(8)
def _shelf(make: Callable[..., Any], key: Hashable) -> deque[Any]:
    return deque(maxlen=1)


def _numbers(arrays: Any) -> int:
    return sum(map(_numbers, arrays)) if isinstance(arrays, tuple) else arrays.size
