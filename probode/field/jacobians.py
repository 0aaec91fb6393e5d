"""Prepare the Jacobian of a vector field: for compiled code, or as blocks for methods in Python."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from probode.arrays import Floats, Indices
from probode.compilation import entry_point
from probode.field import sparsity
from probode.field.evaluation import Field, Jacobian, evaluate, evaluate_jacobian
from probode.field.tape import STATE_SLOT, TIME_SLOT
from probode.field.vector_field import VectorField


class Linearizer:
    """Prepares the Jacobian of `field`, when a method first asks for it.

    `jac(t, y)` is used on the called route only, since a trace has exact derivatives.
    """

    def __init__(
        self, field: VectorField, jac: Callable[[float, Floats], Any] | None, jac_sparsity: Any, mass: Any
    ) -> None:
        self.field, self.jac, self.jac_sparsity, self.mass = field, jac, jac_sparsity, mass
        self.pattern: sparsity.Pattern | None = None

    def prepare(self, t: float, y: Floats) -> tuple[sparsity.Pattern, Jacobian]:
        if self.pattern is None:
            if len(y) <= sparsity.DENSE_SIZE:
                self.pattern = sparsity.full_pattern(len(y))
            else:
                masses = () if self.mass is None else (sparsity.nonzero_entries(self.mass),)
                self.pattern = sparsity.banded_pattern(len(y), self._dependence(t, y), *masses)
            self._jacobian = self.pattern.jacobian(self.mass)
            if self.jac is not None and self.field.reason is not None:
                self._call_jac_from_the_loop(self.jac, self.pattern)
        return self.pattern, self._jacobian

    def _dependence(self, t: float, y: Floats) -> Indices:
        if self.field.reason is None:
            return sparsity.traced_dependence(self.field.compiled)
        if self.jac_sparsity is not None:
            return sparsity.nonzero_entries(self.jac_sparsity)
        # Away from y, since zeros and equal entries there hide terms. The signs are kept.
        size = abs(y) + 1e-3 * (abs(y).max() or 1.0) * (y == 0)
        point = y + 1e-3 * np.copysign(size, y) * np.sin(np.arange(1.0, len(y) + 1) ** 2) ** 2
        if self.jac is not None:
            return sparsity.nonzero_entries(self.jac(t, point))
        f, columns, count = self.field(t, point), [], 0
        for j in range(len(y)):
            moved = point.copy()
            moved[j] += 1e-3 * math.copysign(size[j], y[j])
            columns.append(len(y) * np.flatnonzero(self.field(t, moved) != f) + j)
            sparsity.check_entries(count := count + len(columns[-1]))
        return np.concatenate(columns)

    def _call_jac_from_the_loop(self, jac: Callable[[float, Floats], Any], pattern: sparsity.Pattern) -> None:
        slots, entries, n = self.field.compiled.values[0], self._jacobian.entries, self.field.inputs

        def callback() -> None:
            entries[:] = pattern.entries_of(
                jac(slots.item(TIME_SLOT), slots[STATE_SLOT : STATE_SLOT + n].copy())
            )

        self._callback, self.field.state.jacobian_callback = callback, id(callback)


def jacobian_blocks(linearizer: Linearizer, t: float, y: Floats, scale: Floats, dense: bool) -> Floats:
    """∂f/∂y as one block (1, d, d), or its diagonal as d blocks (d, 1, 1). `scale` is the tolerance on y."""
    _, jacobian = linearizer.prepare(t, y)
    _fill(linearizer.field.compiled, jacobian, t, y, np.empty_like(y), scale)
    if dense:
        blocks = np.zeros((1, len(y), len(y)))
        blocks[0, jacobian.rows, jacobian.columns] = jacobian.entries
        return blocks
    on_diagonal = jacobian.entries * (jacobian.rows == jacobian.columns)
    return np.bincount(jacobian.rows, on_diagonal, len(y)).astype(float)[:, None, None]


@entry_point
def _fill(field: Field, jacobian: Jacobian, t: float, y: Floats, f: Floats, scale: Floats) -> None:
    evaluate(field, t, y, f, True)
    evaluate_jacobian(field, jacobian, t, y, f, scale)
