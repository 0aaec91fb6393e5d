"""One implicit Runge-Kutta step of the field of `ODERNN`, for a batch, with exact first derivatives."""

from typing import NamedTuple

import torch
from torch import Tensor

from probode.classical import ButcherTableau

# The update that passes this test is still applied, so the error that remains is about its square.
TOLERANCE = 1e-7
MAX_ITERATIONS = 2000
FULL_STEPS = 40
CHEAP_ITERATIONS = 8
TYPICAL_SLOPE = 0.75

Factors = tuple[Tensor, Tensor]


class MonotoneField(NamedTuple):
    """g(z) = linear z - Wᵀ tanh(W z + bias) + forcing."""

    linear: Tensor  # (size, size)
    W: Tensor  # (size, size)
    bias: Tensor  # (batch, 1, size)
    forcing: Tensor  # (batch, 1, size)

    def argument(self, stages: Tensor) -> Tensor:
        return stages @ self.W.T + self.bias

    def __call__(self, stages: Tensor) -> Tensor:
        return stages @ self.linear.T - self.argument(stages).tanh() @ self.W + self.forcing

    def jacobian(self, slopes: Tensor) -> Tensor:
        """Of shape (batch, stages, size, size), given the slopes of tanh."""
        return self.linear - (self.W.T * slopes[..., None, :]) @ self.W


def runge_kutta_step(field: MonotoneField, z: Tensor, tableau: ButcherTableau, step: float) -> Tensor:
    """z + Σ b_i K_i, of shape (batch, size), where K_i = h g(z + Σ A_ij K_j)."""
    A, b = z.new_tensor(tableau.A.tolist()), z.new_tensor(tableau.b.tolist())
    with torch.no_grad():
        increments, factors = _solve_stages(field, z[:, None], A, step)
    # The derivative of a Newton update at the solution is the derivative of the solution.
    residual = increments - step * field(z[:, None] + A @ increments)
    return z + b @ (increments - _solve(factors, residual))


def _solve_stages(field: MonotoneField, z: Tensor, A: Tensor, step: float) -> tuple[Tensor, Factors]:
    """The increments K, (batch, stages, size), and the LU factors of Newton's matrix there.

    Newton's method cycles on a steep tanh, and a line search makes it crawl. So this is its
    primal-dual form: the value p of tanh(u) is a separate unknown in [-1, 1], with p u / tanh(u) = u.
    Far from the solution that takes cautious secant steps; near it, Newton's.
    """
    increments = _first_guess(field, z, A, step)
    dual = field.argument(z + A @ increments).tanh()
    for iteration in range(MAX_ITERATIONS):
        stages = z + A @ increments
        u = field.argument(stages)
        value = u.tanh()
        secant, tangent = value / u, 1 - value**2
        slopes = torch.where(u == 0, 1.0, secant - (secant - tangent) * dual / value)
        factors = _factor(field.jacobian(slopes), A, step)
        update = -_solve(factors, increments - step * field(stages))
        moves = update.abs() > TOLERANCE * (1 + increments.abs() + z.abs())
        if not (moves | ((dual - value).abs() > TOLERANCE)).any():
            return increments + update, factors
        # Short steps of changing length break the rare cycle.
        share = 1.0 if iteration < FULL_STEPS else 1 / (2 + iteration % 7)
        increments = increments + share * update
        dual = dual.lerp((value + slopes * ((A @ update) @ field.W.T)).clamp(-1, 1), share)
    raise RuntimeError("The stages of ODERNN did not converge: use a smaller `step` or another `tableau`.")


def _first_guess(field: MonotoneField, z: Tensor, A: Tensor, step: float) -> Tensor:
    """Iterations with one matrix for the whole batch, which cost little and usually all but converge."""
    increments = z.new_zeros(len(z), len(A), z.shape[2])
    factors = _factor(field.jacobian(torch.full_like(increments[:1], TYPICAL_SLOPE)), A, step)
    inverse = torch.linalg.lu_solve(*factors, torch.eye(len(A) * z.shape[2]).to(z)[None])[0]
    for _ in range(CHEAP_ITERATIONS):
        residual = increments - step * field(z + A @ increments)
        increments = increments - (residual.flatten(1) @ inverse.T).reshape(residual.shape)
    return increments


def _factor(jacobians: Tensor, A: Tensor, step: float) -> Factors:
    """The LU factors of the matrix with blocks δ_ij I - h A_ij J_i."""
    blocks = -step * A[:, None, :, None] * jacobians[..., None, :]
    matrix = blocks.flatten(3).flatten(1, 2)
    matrix.diagonal(dim1=1, dim2=2).add_(1)
    return torch.linalg.lu_factor_ex(matrix)[:2]


def _solve(factors: Factors, residual: Tensor) -> Tensor:
    return torch.linalg.lu_solve(*factors, residual.flatten(1)[..., None]).reshape(residual.shape)
