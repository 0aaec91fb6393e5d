"""Find the most probable parameters, by lowering the diffusion in stages."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from probode.inference.beliefs import Beliefs
from probode.inference.discretisation import Discretisation, check_filter
from probode.inference.model import Model
from probode.inference.result import Fit
from probode.inference.stages import FINAL, ROUGH, Climber, InTheLimit, LastStage, OnAGrid
from probode.inference.tempering import temper, tempering_work
from probode.inference.verdict import conclude, misfit

Attempt = tuple[float, tuple[float, ...]]

# Attempts follow each other until the residuals look like noise. Each has a factor on the first guess,
# and for each stage how far the solution may drift from one datum to the next, as a share of its size.
_ATTEMPTS = (
    (1.0, (0.3, 0.03, 0.003)),
    (1.0, ()),
    (0.2, (0.3, 0.03, 0.003)),
    (1.0, (0.03, 0.01, 0.001)),
    (3.0, (1.0, 0.1, 0.01)),
)
_CHEAP, _AFFORDABLE = 1e6, 2e9  # the work of a tempered evaluation, up to which it comes first, or at all
_TELLING_DATA = 50  # fewer residuals may look like noise at a local optimum, so all attempts run


def fit(
    fun: Callable[..., Any],
    t_span: Any,
    y0: Any,
    t_data: Any,
    y_data: Any,
    params0: Any,
    *,
    noise: Any = None,
    observe: Any = None,
    fit_y0: Any = False,
    fit_noise: bool | None = None,
    bounds: Any = None,
    priors: Any = None,
    tempering: bool = True,
    likelihood: str = "fenrir",
    diffusion: Any = None,
    step: Any = None,
    order: int = 4,
    args: Any = None,
    tstops: Any = None,
) -> Fit:
    """Estimate the parameters of ``y' = fun(t, y, *params)`` from noisy data, with their uncertainty.

    Parameters
    ----------
    fun : callable
        ``fun(t, y, *params, *args)`` returns y', shape (d,).
    t_span : (float, float)
        From the time of `y0` to that of the last datum, or beyond for a forecast.
    y0 : array_like, shape (d,)
    t_data : array_like, shape (n,)
    y_data : array_like, shape (m, n)
        Or a data frame with a row for each time. NaN marks a missing value.
    params0 : sequence of floats or arrays
        A first guess.
    noise : float or array_like, shape (m,), optional
        The std of each row's noise, if it is known.
    observe : list of int, matrix (m, d) or callable, optional
        What the rows hold: these components, the matrix times y, or ``observe(t, y, *params, *args)``.
    fit_y0 : bool or list of int
        Which initial values to estimate too.
    fit_noise : bool, optional
        Whether to estimate the noise levels; by default, unless `noise` is given.
    bounds, priors : list or dict, optional
        Pairs ``(low, high)``, and distributions from `scipy.stats`. A list has an entry or None for
        each parameter. A dict goes by the names of `fun`'s arguments, "y0[0]" or "noise[0]".
    tempering : bool
        Begin with a large diffusion, under which the solution follows the data and local optima are few.
    likelihood, diffusion, step, order
        As for `Likelihood`; they describe the last stage. Without `step` and `diffusion`, that is the limit
        of zero diffusion, in which the likelihoods agree and the steps are adaptive.
    args : tuple, optional
        Arguments that are known.
    tstops : array_like or dict, optional
        Times at which `fun` jumps. A dict maps each to ``reset(t, y, *params, *args)``, such as a dose.

    Returns
    -------
    Fit
        Print it for a summary. Any doubt about it is in `message`, and is issued as a warning.

    Examples
    --------
    >>> import numpy as np, probode
    >>> t = np.linspace(0, 2, 50)
    >>> data = np.exp(-1.5 * t) + np.random.default_rng(0).normal(0, 0.01, 50)
    >>> result = probode.fit(lambda t, y, k: -k * y, (0, 2), [1.0], t, data, [0.3])
    >>> result.params.round(1), result.std.round(2)
    (array([1.5]), array([0.01]))
    """
    fit_noise = noise is None if fit_noise is None else fit_noise
    if noise is None and not fit_noise:
        raise ValueError("with fit_noise=False, `noise` must be given")
    options = {"noise": noise, "observe": observe, "args": args, "tstops": tstops, "fit_y0": fit_y0}
    model = Model(fun, t_span, y0, t_data, y_data, params0, **options, fit_noise=fit_noise)
    if model.noise_start == 0:
        raise ValueError("there is nothing to fit: `params0` is empty, and `fit_y0` is not set")
    if fit_noise and model.observed.sum() <= model.noise_start:
        raise ValueError(
            f"{model.observed.sum()} data cannot determine the noise beside the other unknowns; give `noise`"
        )
    check_filter(model, likelihood, order)
    climber = Climber(Beliefs(model, bounds, priors))

    def last_stage() -> LastStage:
        if step is None and diffusion is None:
            return InTheLimit(model, climber)
        return OnAGrid(Discretisation(model, likelihood, step, diffusion, order), climber)

    stages = _explore(model, climber, last_stage, _attempts(model) if tempering else [(1.0, ())])
    best = max(stages, key=lambda stage: stage.optimum.value + stage.optimum.converged)
    best.settle(best.optimum.x, FINAL)
    result = conclude(best, climber)
    if result.doubts and any(stage.is_chaotic for stage in stages):
        result.doubts.append("The model seems chaotic: try likelihood='forecast' with a larger `diffusion`.")
    if result.doubts:
        warnings.warn(result.message, stacklevel=2)
    return result


def _attempts(model: Model) -> list[Attempt]:
    """Tempering costs d³ a step, so a large problem tries without it first, and a huge one only so."""
    if (work := tempering_work(model)) <= _CHEAP:
        return list(_ATTEMPTS)
    affordable = ((factor, drifts if work <= _AFFORDABLE else ()) for factor, drifts in _ATTEMPTS)
    return list(dict.fromkeys([(1.0, ()), *affordable]))


def _explore(
    model: Model, climber: Climber, last_stage: Callable[[], LastStage], attempts: list[Attempt]
) -> list[LastStage]:
    stages, start, (low, high, _) = [], climber.beliefs.start, climber.beliefs.region
    for factor, drifts in attempts:
        stages.append(stage := last_stage())
        x = np.append(factor * start[: model.p], start[model.p :]).clip(low, high)
        stage.settle(temper(model, climber, x, drifts) if drifts else x, ROUGH)
        if stage.optimum.converged and model.observed.sum() >= _TELLING_DATA and not misfit(stage):
            break
    return stages
