"""The part of the error that is a shift in time.

On orbits and across fronts, most of the error is phase. It is large beside the rest, and a rule
that leaked a little of it into the energy or the slow variables would spoil the estimate. So it
is kept apart: e(t) = m(t) - m(t - lag) + rest(t), where the rest obeys the error equation with f
taken at t + lag. An f that depends on t gets a lag only from a stiff stretch, where there are
fronts, and not if it may jump in t, since the shift would move the jump into the middle of a step.
"""

from probode.arrays import TINY, Floats
from probode.calibration.path import ERROR, SLOPE, Grid
from probode.compilation import compiled, vectorised
from probode.curve import locate
from probode.tolerance import ATOL, RTOL

# In steps. A transfer is exact to second order only. Ahead of a stiff front the steps shrink so fast
# that a larger shift has to be taken in parts.
_LARGEST_TRANSFER, _LARGEST_SHIFT = 0.1, 2.0


@vectorised
def transfer_to_lag(grid: Grid, n: int, node: Floats, weight: Floats, stiff: bool) -> None:
    """Move the part of the rest that lies along m' into the lag, if that is most of it."""
    e, d, state = node[ERROR], node.shape[1], grid.states[n]
    slope, bend = state[d:], state[min(2 * d, len(state) - d) :]
    along, speed, size = 0.0, TINY, 0.0
    for i in range(d):
        weight[i] = 1 / (
            grid.tolerance[ATOL, i] + grid.tolerance[RTOL, i] * (abs(state[i]) + abs(slope[i])) + TINY
        )
        a, b = e[i] * weight[i], slope[i] * weight[i]
        along, speed, size = along + a * b, speed + b * b, size + a * a
    share = along / speed
    if (
        len(state) > 2 * d
        and share * along > 0.5 * size
        and abs(share) < (_LARGEST_SHIFT if stiff else _LARGEST_TRANSFER)
    ):
        share = min(max(share, -_LARGEST_TRANSFER), _LARGEST_TRANSFER)
        grid.lags[n] += share * grid.units[n]
        for i in range(d):
            e[i] -= share * (slope[i] - share * bend[i])
            node[SLOPE, i] -= 2 * share * bend[i] / grid.units[n]


@compiled
def add_lag(grid: Grid, path: Floats) -> None:
    """Turn the rest into the whole error. Where the shift leaves the piece, its mirror image serves."""
    t, d = grid.t, path.shape[2]
    low, high = min(t[0], t[-1]), max(t[0], t[-1])
    for n in range(len(t)):
        lag, sign, k = grid.lags[n], 1.0, n
        if lag == 0:
            continue
        offset = -lag
        if abs(lag) > 0.5 * abs(grid.units[n]):
            if not low <= t[n] - lag <= high and abs(t[n] + lag - (low + high) / 2) < abs(
                t[n] - lag - (low + high) / 2
            ):
                sign = -1.0
            target = min(max(t[n] - sign * lag, low), high)
            k = locate(t, target, 0)
            k += abs(t[k + 1] - target) < abs(t[k] - target)
            offset = target - t[k]
        x, rate, own_rate = offset / grid.units[k], 1 / grid.units[k], 1 / grid.units[n]
        here, there, e, slope = grid.states[n], grid.states[k], path[n, ERROR], path[n, SLOPE]
        moving, first, second = here[d:], there[d:], there[2 * d :]
        for i in range(d):
            e[i] += sign * ((here[i] - there[i]) - x * (first[i] + x * second[i]))
        for i in range(d):
            slope[i] += sign * ((own_rate * moving[i] - rate * first[i]) - 2 * x * rate * second[i])
