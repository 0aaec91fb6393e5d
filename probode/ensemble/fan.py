"""The fan chart of a distribution over paths."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from probode.plot.curves import axes_or_new, choose, labels

_COVERAGES = np.array([0.95, 0.8, 0.5])


def fan_chart(
    result: Any, components: Any = None, names: Sequence[str] | None = None, ax: Axes | None = None
) -> Axes:
    """See `Propagation.plot`."""
    chosen = choose(result, components)
    lower, upper = result.quantile([0.5 - _COVERAGES / 2, 0.5 + _COVERAGES / 2])
    median, names, ax = result.quantile(0.5), labels(result, chosen, names), axes_or_new(ax)
    for i, name in zip(chosen, names):
        (line,) = ax.plot(result.t, median[i], label=name)
        for low, high in zip(lower[:, i], upper[:, i]):
            ax.fill_between(result.t, low, high, color=line.get_color(), alpha=0.17, linewidth=0)
    ax.set(xlabel="t", ylabel="y")
    ax.legend(title="median; 50, 80, 95%", fontsize="small", title_fontsize="small")
    return ax
