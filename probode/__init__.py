"""Probabilistic ODE solvers: SciPy's `solve_ivp`, with error bars that hold."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from probode import diagnostics, priors
from probode.classical import ButcherTableau, Perturbed, RungeKuttaGP
from probode.filter.options import GPFilter
from probode.ivp import solve_ivp, solve_second_order
from probode.solution import Marginals, Solution

if TYPE_CHECKING:
    from probode.ensemble import propagate, solve_ensemble
    from probode.inference import Fit, Likelihood, fit, log_likelihood

__all__ = [
    "ButcherTableau",
    "Fit",
    "GPFilter",
    "Likelihood",
    "Marginals",
    "Perturbed",
    "RungeKuttaGP",
    "Solution",
    "diagnostics",
    "fit",
    "log_likelihood",
    "priors",
    "propagate",
    "solve_ensemble",
    "solve_ivp",
    "solve_second_order",
]


_SUBPACKAGES = ("autograd", "classical", "ensemble", "forecast", "inference", "kernels", "plot", "problems")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]


def __getattr__(name: str) -> Any:
    """Import what a single solve does not need, such as torch, when it is first used."""
    if name in ("propagate", "solve_ensemble"):
        return getattr(import_module("probode.ensemble"), name)
    if name in ("Fit", "Likelihood", "fit", "log_likelihood"):
        return getattr(import_module("probode.inference"), name)
    if name not in _SUBPACKAGES:
        raise AttributeError(f"module 'probode' has no attribute {name!r}")
    return import_module(f"probode.{name}")
