"""Read a user's series and counts, and cut a series into windows.

Users give series as (d, n). Inside the package time comes first: a series is (n, d) and a batch of
windows is (batch, length, d).
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SPACING_TOLERANCE = 0.01  # of a step; loose enough for times that were rounded in a file
CALENDAR_TOLERANCE = 0.1  # and for months


def read_series(data: Any, name: str) -> NDArray[np.float64]:
    """An array, tensor, data frame or solution as finite values of shape (d, n)."""
    if hasattr(data, "iloc"):
        if _has_gaps(data.index):
            raise ValueError(f"The index of `{name}` is not evenly spaced: resample it.")
        data = data.to_numpy(object, copy=True, na_value=np.nan).T  # integers could not hold NaN
    elif hasattr(data, "t") and hasattr(data, "y"):
        if _is_uneven(data.t, SPACING_TOLERANCE):
            raise ValueError(f"The times of `{name}` are not evenly spaced: solve with an even `t_eval`.")
        data = data.y
    if isinstance(data, Tensor):
        data = data.detach().cpu().to(torch.promote_types(data.dtype, torch.float64)).numpy()
    try:
        given = np.ma.asarray(data)
        if given.dtype.kind in "cmM":
            raise TypeError(f"it has dtype {given.dtype}")
        values = np.atleast_2d(np.ma.filled(given.astype(float), np.nan))
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must hold real numbers in shape (d, n): {error}.") from None
    if values.ndim != 2 or values.size == 0:
        raise ValueError(f"`{name}` must have shape (d, n) or (n,) and not be empty, but has {values.shape}.")
    if not np.isfinite(values).all():
        component, point = np.argwhere(~np.isfinite(values))[0]
        raise ValueError(f"`{name}` contains NaN or infinity, first in component {component}, point {point}.")
    return np.ascontiguousarray(values)


def _has_gaps(index: Any) -> bool:
    """Whether a pandas index holds times, and not just labels, and those are uneven."""
    kind = index.dtype.kind
    if kind in "mM":
        return index.freq is None and _is_uneven((index - index.min()).total_seconds(), CALENDAR_TOLERANCE)
    holds_times = kind == "f" or (kind in "iu" and index.is_monotonic_increasing)
    return holds_times and _is_uneven(index, SPACING_TOLERANCE)


def _is_uneven(times: Any, tolerance: float) -> bool:
    steps = np.diff(np.asarray(times, dtype=float))
    return steps.size > 0 and not np.allclose(steps, steps.mean(), rtol=tolerance, atol=0)


def all_windows(series: Tensor, length: int) -> Tensor:
    """A view of every run of `length` points, (n - length + 1, length, d)."""
    return series.unfold(0, length, 1).transpose(1, 2)


def spread_windows(series: Tensor, length: int, count: int) -> Tensor:
    """At most `count` runs of `length` points, evenly spread from the first to the last."""
    windows = all_windows(series, length)
    return windows[torch.linspace(0, len(windows) - 1, min(count, len(windows)), dtype=torch.float64).long()]


def random_windows(series: Tensor, length: int, count: int) -> Tensor:
    """At most `count` distinct runs of `length` points, in random order."""
    windows = all_windows(series, length)
    return windows[torch.randperm(len(windows))[:count]]


def typical_change(series: Tensor, lag: int) -> Tensor:
    """The root mean square change over 1 to `lag` points, (d,); 1 for a constant component."""
    runs = spread_windows(series, lag + 1, 1000)
    change = (runs[:, 1:] - runs[:, :1]).square().mean((0, 1)).sqrt()
    return torch.where(change > 0, change, 1.0)


def roll(advance: Callable[[Tensor], Tensor], windows: Tensor, steps: int) -> Tensor:
    """Feed `advance`, which maps windows to the points after them, its own output: (batch, steps, d)."""
    pieces, done = [], 0
    while done < steps:
        pieces.append(advance(windows))
        done += pieces[-1].shape[1]
        windows = torch.cat([windows, pieces[-1]], dim=1)[:, -windows.shape[1] :]
    return torch.cat(pieces, dim=1)[:, :steps]


def root_mean_square(values: Tensor) -> Tensor:
    """Over time, without the overflow or underflow of squaring very large or small values."""
    peak = values.abs().amax(0)
    return peak * (values / peak).nan_to_num(0.0).square().mean(0).sqrt()


def default_window(length: int) -> int:
    """100 points, or a quarter of a short series."""
    return min(max(length // 4, 10), 100)
