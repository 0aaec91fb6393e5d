"""Collect what a solve returns, piece by piece."""

import numpy as np

from probode.arrays import Floats
from probode.inputs import InitialValueProblem
from probode.posterior import Known, Piece, Posterior


class Output:
    """Values at `t_eval`, or at the steps; and the pieces themselves, if `dense`."""

    def __init__(self, problem: InitialValueProblem, t_eval: Floats | None, dense: bool) -> None:
        self.problem, self.t_eval, self.dense = problem, t_eval, dense
        self.pieces: list[Piece] = []
        self.methods: list[tuple[float, str]] = []  # (from when, what ran)
        self._times: list[Floats] = []
        self._means, self._stds = _Rows(t_eval), _Rows(t_eval)
        self._taken, self._fresh = 0, True
        self._ordered = t_eval if t_eval is None or problem.direction > 0 else -t_eval

    def restart(self) -> None:
        """The state has been set anew, so the next piece's first node is an output too."""
        self._fresh = True

    def add(self, piece: Piece, method: str) -> None:
        if not self.methods or self.methods[-1][1] != method:
            self.methods.append((float(piece.t[0]), method))
        if self.dense:
            self.pieces.append(piece)
        if self.t_eval is None or self._ordered is None:
            times = piece.t if self._fresh else piece.t[1:]
        else:
            end = self._ordered.searchsorted(self.problem.direction * piece.t.item(-1), side="right")
            times, self._taken = self.t_eval[self._taken : end], int(end)
        self._fresh = False
        if len(times):
            self._times.append(times)
            self._means.add(piece.mean(times, 0))
            if piece.bars is not None:
                self._stds.add(piece.bars.std(times))

    def posterior(self, has_std: bool) -> Posterior:
        known = (
            Known(self.problem.y0, self.problem.field(self.problem.t0, self.problem.y0))
            if not self.pieces
            else None
        )
        pieces = self.pieces or [Piece(np.full(2, self.problem.t0), known, known if has_std else None)]  # type: ignore[arg-type]
        return Posterior(pieces, self.problem.direction)

    def arrays(self, has_std: bool, finished: bool) -> tuple[Floats, Floats, Floats | None]:
        """t (n,), y (n, d) and std (n, d)."""
        problem = self.problem
        if not self._times:  # no step was taken, or none reached an output
            t = np.array([problem.t0, problem.t_end][: 1 + finished]) if self.t_eval is None else self.t_eval
            t = t if finished else t[t == problem.t0]
            y = np.tile(problem.y0, (len(t), 1))
            return t, y, np.zeros_like(y) if has_std else None
        t, y = np.concatenate(self._times), self._means.joined()
        if self._stds.count or not has_std:
            return t, y, self._stds.joined() if has_std else None
        return t, y, Posterior(self.pieces, problem.direction).std(t)


class _Rows:
    """Parts of one array. Where `t_eval` tells its length, they go straight into it, to halve the memory."""

    def __init__(self, t_eval: Floats | None) -> None:
        self.count, self._length = 0, None if t_eval is None else len(t_eval)
        self._parts: list[Floats] = []

    def add(self, rows: Floats) -> None:
        first, self.count = self.count, self.count + len(rows)
        if self._length is None or len(rows) == self._length:
            self._parts.append(rows)
        else:
            self._parts = self._parts or [np.empty((self._length, rows.shape[1]))]
            self._parts[0][first : self.count] = rows

    def joined(self) -> Floats:
        return self._parts[0][: self.count] if len(self._parts) == 1 else np.concatenate(self._parts)
