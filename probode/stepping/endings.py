"""How a solve ends, and what it then says."""

import math

from probode.arrays import TINY, Floats
from probode.stepping import control
from probode.stepping.course import Course

FINISHED = 0, "The solver successfully reached the end of the integration interval."
TERMINATED = 1, "A termination event occurred."
PACE_STEPS = 100_000  # steps over which the pace of a solve is judged


class Ended(Exception):
    """Carries the status and message with which a solve ends."""


class Overlooked(Exception):
    """A long step has passed over something, such as a pulse. Carries a `max_step` that should not."""


def check_pace(course: Course, earlier_steps: int, earlier_t: float) -> None:
    """End a solve that, at its pace since then, would need far more steps than the default budget."""
    problem, clock = course.problem, course.clock
    needed = (clock.steps - earlier_steps) * abs(problem.t_end - clock.t) / (abs(clock.t - earlier_t) + TINY)
    if problem.step_budget is None and not problem.fixed and math.inf > needed > 2 * course.budget:
        raise Ended(
            -1,
            f"The solve has stalled at t = {clock.t:.12g}: it would need {needed:.1e} more "
            "steps. `fun` may switch back and forth there, or be too stiff for the method. "
            "Loosen the tolerances, or set `step_budget` to go on.",
        )


def explain(status: int, course: Course, y: Floats) -> str:
    """The message for a clock's failing `status`, at the state y."""
    where, largest = f"at t = {course.clock.t:.12g}", abs(y).max()
    if status == control.OUT_OF_STEPS:
        return (
            f"The budget of {course.budget} steps ran out {where}. Raise `step_budget` or loosen "
            "the tolerances; for a stiff problem use method='auto', and for a long one `t_eval`."
        )
    smaller = "Try a smaller `step`, or none. " if course.problem.fixed else ""
    if status == control.NOT_FINITE:
        return (
            f"`fun` or the solution is NaN or infinite {where}, where max |y| = {largest:.3g}. "
            f"{smaller}Check whether the solution blows up or leaves the domain of `fun`."
        )
    if status == control.NOT_CONVERGED:
        return (
            f"Newton's iteration does not converge {where}, where max |y| = {largest:.3g}. "
            f"{smaller}Check whether the solution blows up, and any `jac` and `jac_sparsity`."
        )
    return (
        f"Required step size is less than spacing between numbers {where}. The solution may blow up "
        f"there: max |y| = {largest:.3g}. If it should not, check `fun`, declare a jump in `tstops`, "
        "or shift the times towards zero."
    )
