"""Many solves at once, and the uncertainty that the inputs of a problem cause."""

from probode.ensemble.distribution import Distribution, Propagation
from probode.ensemble.propagation import propagate
from probode.ensemble.results import Ensemble
from probode.ensemble.solve import solve_ensemble
from probode.ensemble.statistics import Statistics

__all__ = ["Distribution", "Ensemble", "Propagation", "Statistics", "propagate", "solve_ensemble"]
