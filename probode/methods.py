"""From the `method` argument to the stepper that runs."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from probode.classical import catalogue
from probode.classical.gp_chain import GPStepper
from probode.classical.perturbed import Perturbed, PerturbedStepper
from probode.classical.runge_kutta_gp import RungeKuttaGP
from probode.classical.stepper import TableauStepper
from probode.classical.tableau import ButcherTableau
from probode.filter.hooked import HookedStepper
from probode.filter.options import GPFilter
from probode.filter.stepper import FilterStepper
from probode.filter.sweeps import IteratedSmoother
from probode.inputs import InitialValueProblem
from probode.scipy_methods import SCIPY_NAMES
from probode.stepping.course import Course
from probode.stepping.driver import Stepper

_FILTERS = {name: GPFilter(linearization=name) for name in ("auto", "EK0", "EK1", "DiagonalEK1")}


class Method(NamedTuple):
    stepper: Callable[[InitialValueProblem, Course], Stepper]
    has_std: bool
    calibrated: bool  # whether its pieces get bars from the defect


def resolve(method: Any) -> Method:
    return (_resolve_name if isinstance(method, str) else _resolve)(method)


@lru_cache
def _resolve_name(name: str) -> Method:
    return _resolve(name)


def _resolve(method: Any) -> Method:
    options = _FILTERS.get(method, method) if isinstance(method, str) else method
    if isinstance(options, GPFilter) and options.has_kernel:
        from probode.kernel_filter.stepper import KernelStepper  # imports torch

        return Method(partial(KernelStepper, options), True, options.calibration == "defect")
    if isinstance(options, GPFilter):
        stepper = (
            IteratedSmoother if options.sweeps else HookedStepper if options.needs_hooks else FilterStepper
        )
        return Method(partial(stepper, options), True, options.calibration == "defect")
    tableau = catalogue.find(method) if isinstance(method, str) else method
    if isinstance(tableau, ButcherTableau):
        return Method(partial(TableauStepper, tableau), False, False)
    if isinstance(method, RungeKuttaGP):
        return Method(partial(GPStepper, method), True, True)
    if isinstance(method, Perturbed):
        return Method(partial(PerturbedStepper, method), True, False)
    raise ValueError(
        "`method` must be a GPFilter, ButcherTableau, RungeKuttaGP or Perturbed, or one of "
        f"{[*_FILTERS, *catalogue.NAMES, *SCIPY_NAMES]}, not {method!r}"
    )
