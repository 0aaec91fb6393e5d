"""Solve a checked problem, and present the result."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from probode.arrays import Floats
from probode.inputs import LEAST_RTOL, InitialValueProblem
from probode.methods import Method
from probode.posterior import Piece
from probode.solution import Solution
from probode.stepping.course import Course
from probode.stepping.driver import Driver
from probode.stepping.endings import Overlooked
from probode.stepping.events import Events
from probode.stepping.output import Output
from probode.stepping.resets import opaque_resets
from probode.tolerance import RTOL

_MOST_SOLVES = 6


@dataclasses.dataclass
class Request:
    """What the caller wants of a solve, beyond the problem."""

    method: Method
    t_eval: Floats | None
    dense_output: bool
    events: Any
    progress: bool


def solve(problem: InitialValueProblem, request: Request, *observers: Callable[[Piece], None]) -> Solution:
    """Solve once; or again, if steps prove too long or a trace turns out not to match its function."""
    method, field = request.method, problem.field
    dense = request.dense_output or request.t_eval is None
    keep = dense or (method.has_std and not method.calibrated)
    events = None if request.events is None else Events(request.events, problem, field.reason)
    opaque = opaque_resets(problem, events) if events or problem.stops else {}
    if (events or opaque) and field.reason is None and (reason := _hidden_effects(opaque, events)):
        field.distrust(reason)
    course, output = Course(problem, events, keep, method.calibrated), Output(problem, request.t_eval, keep)
    driver = Driver(problem, course, method.stepper(problem, course), output, events, list(observers), opaque)
    try:
        status, message = _run_with_progress(driver) if request.progress else driver.run()
    except Overlooked as overlooked:
        max_step = overlooked.args[0]
        first_step = problem.first_step and min(problem.first_step, max_step)
        return solve(
            dataclasses.replace(problem, max_step=max_step, first_step=first_step), request, *observers
        )
    if status < 0 and field.has_guards:  # the NaN that stopped it may stand for an exception
        field.distrust("it raises an exception in some branch")
        return solve(problem, request, *observers)
    for traced in (field, events and events.field, problem.invariants):
        if traced and (reason := traced.audit(driver.checkpoints)):
            for untrusted in (field, problem.invariants):
                if untrusted:
                    untrusted.distrust(reason)
            return solve(problem, request, *observers)
    return _present(driver, status, message, method.has_std, dense)


def _hidden_effects(opaque: dict[Any, str], events: Events | None) -> str | None:
    """An event or reset that cannot be traced may change what `fun` reads, and so outdate its trace."""
    reason = (events and events.field.reason) or next(iter(opaque.values()), None)
    return reason and f"an event or reset may change what it reads, since {reason}"


def solve_to_global_error(problem: InitialValueProblem, request: Request) -> Solution:
    """Tighten the steps until the std meets the tolerances everywhere."""
    if not request.method.calibrated or problem.fixed:
        raise ValueError("`global_error` needs adaptive steps and the default calibration")
    factor, floor, excess = 1.0, LEAST_RTOL / problem.accuracy, 0.0
    attempts = []

    def measure(piece: Piece) -> None:
        nonlocal excess
        assert piece.bars is not None
        times = np.append(piece.t, piece.t[:-1] + np.diff(piece.t) / 2)
        excess = max(excess, _excess(problem, piece.mean(times, 0), piece.bars.std(times)))

    for _ in range(_MOST_SOLVES):
        excess, tolerance = 0.0, problem.tolerance * factor
        tolerance[RTOL] = np.maximum(tolerance[RTOL], LEAST_RTOL)
        solution = solve(dataclasses.replace(problem, tolerance=tolerance), request, measure)
        if not solution.success or excess <= 1:
            return solution
        attempts.append((excess, solution))
        if factor <= floor:
            break
        factor = max(factor * 0.3 / excess, floor)
    least, closest = min(attempts, key=lambda attempt: attempt[0])
    closest.status = -1
    closest.message = (
        f"The global error cannot be brought within `rtol` and `atol`: at best the std is {least:.3g} times "
        "the tolerance. Rounding errors may grow too fast here; loosen the tolerances or shorten the span."
    )
    return closest


def _excess(problem: InitialValueProblem, means: Floats, stds: Floats) -> float:
    """The largest std in tolerances. `means` holds nodes, then midpoints; a zero between two counts."""
    nodes = means[: len(means) // 2 + 1]
    sizes = np.concatenate([nodes, means[len(nodes) :] * (nodes[:-1] * nodes[1:] > 0)])
    return float((stds / problem.scale(sizes)).max())


def _run_with_progress(driver: Driver) -> tuple[int, str]:
    from tqdm.auto import tqdm

    t0, span = driver.problem.t0, abs(driver.problem.t_end - driver.problem.t0)

    def show(piece: Piece) -> None:
        bar.set_postfix_str(f"t = {piece.t[-1]:.4g}", refresh=False)
        bar.update(round(1000 * abs(piece.t[-1] - t0) / span) - bar.n)

    driver.observers.append(show)
    with tqdm(total=1000, bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}") as bar:
        return driver.run()


def _present(driver: Driver, status: int, message: str, has_std: bool, dense: bool) -> Solution:
    problem, output, events = driver.problem, driver.output, driver.events
    layout, counts, reason = problem.layout, problem.field.state, problem.field.reason
    t, y, std = output.arrays(has_std, status == 0)
    y, std = layout.to_user(y).T, None if std is None else layout.std_to_user(std).T
    solution = Solution(
        t,
        y,
        std,
        status,
        message,
        output.methods or [(problem.t0, driver.stepper.name)],
        "traced" if reason is None else "called",
        "its arithmetic runs as compiled code" if reason is None else reason,
        counts.nfev,
        counts.njev,
        counts.nlu,
        driver.clock.steps,
        driver.clock.rejections,
        _posterior=output.posterior(has_std) if dense else None,
        _layout=layout,
        kernel=getattr(driver.stepper, "kernel", None),
    )
    if layout.ode_order == 2:
        (solution.y, dy), (solution.std, dy_std) = (
            np.split(y, 2),
            (None, None) if std is None else np.split(std, 2),
        )
        solution._slopes = dy, dy_std
    if events:
        solution.t_events = [np.array([hit.t for hit in found]) for found in events.found]
        solution.y_events = [np.array([layout.to_user(hit.y) for hit in found]) for found in events.found]
        if has_std:
            solution.t_events_std = [np.array([hit.std for hit in found]) for found in events.found]
    return solution
