"""Derivatives of a solution, on arrays: forward sensitivities and the adjoint."""
