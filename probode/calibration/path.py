"""The arrays that the parts of the calibration share."""

from typing import NamedTuple

from probode.arrays import Floats

# Rows of an error path at a node: e, e', the part of e mid-step that a cubic through the step's
# ends misses, and the std of the Markov part.
ERROR, SLOPE, BUMP, SPREAD = range(4)


# Rows of the memory that passes from piece to piece. The first three start at y0, the others at zero.
# LAST_MEAN, LAST_ERROR and LAST_REST are those of the last node; TOTALS holds single numbers.
LOWEST, HIGHEST, LAST_MEAN, LAST_ERROR, LAST_REST, LAST_SPREAD, CENTRE, DEVIATION, TOTALS = range(9)
ELAPSED, STEPS, MEAN_SQUARE, LAST_LAG, PEAK_SQUARE, OVERLOOKED, TOTAL_COUNT = range(7)
REACH, AVERAGE, MEMORY_ROWS = range(9, 12)  # scratch


class Grid(NamedTuple):
    """A `Hermite` with flat states, and what the error equation needs along it."""

    t: Floats
    units: Floats
    states: Floats
    tolerance: Floats
    lags: Floats  # at each node, the time by which the true solution trails the mean
    weights: Floats  # see `stage_weights`
    scratch: Floats  # like weights[0]
