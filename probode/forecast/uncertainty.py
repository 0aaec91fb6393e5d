"""Error bars of a forecast, from its errors on held-out data and the disagreement of its members."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from probode.forecast.series import spread_windows

BACKTEST_ORIGINS = 16
LONGEST_BACKTEST = 1000
MOST_POWER = 4.0
# The held-out points also chose the model, so its errors there are on the low side.
SELECTION_MARGIN = 1.25


class Caution(NamedTuple):
    """How far to trust the backtest."""

    margin: float  # the factor on the whole std
    least_power: float  # beyond the backtest, errors grow at least as this power of the lead


ON_OLD_GROUND = Caution(margin=1.0, least_power=0.75)
# The members share the bias of an extrapolation, and it grows at least like a missed curvature.
ON_NEW_GROUND = Caution(margin=2.0, least_power=2.0)


def backtest(forecast: Callable[[Tensor, int], Tensor], series: Tensor, split: int, window: int) -> Tensor:
    """The root mean square error at each lead, (leads, d), of forecasts that start at or after `split`."""
    n = len(series)
    leads = min(n - split, LONGEST_BACKTEST)
    origins = torch.linspace(split, n - 1 - leads // 4, BACKTEST_ORIGINS).long().unique()[:, None]
    mean = forecast(series[origins + torch.arange(-window, 0)], leads)
    points = origins + torch.arange(leads)
    known = (points < n)[..., None].to(series.device)
    error = torch.where(known, mean - series[points.clamp(max=n - 1)], 0.0)
    return (error.square().sum(0) / known.sum(0)).sqrt()


def change_by_lead(series: Tensor) -> Tensor:
    """The root mean square change of the series over each lead up to half its length, (n // 2, d)."""
    n = len(series)
    leads = torch.arange(1, n // 2 + 1, device=series.device)
    products = torch.fft.irfft(torch.fft.rfft(series, 2 * n, dim=0).abs().square(), dim=0)[leads]
    energy = series.square().cumsum(0)
    squares = energy[n - 1 - leads] + energy[-1] - energy[leads - 1] - 2 * products
    return (squares.clamp(min=0) / (n - leads)[:, None]).sqrt()


def is_on_new_ground(series: Tensor, split: int, window: int) -> bool:
    """Whether the end of `series` is more like the end of `series[:split]` than like anything earlier."""
    past = spread_windows(series[:split], window, 1000)
    nearest = int((past - series[-window:]).square().sum((1, 2)).argmin())
    return nearest + 1 >= 0.97 * len(past)


def forecast_std(members: Tensor, backtest_error: Tensor, change: Tensor, new_ground: bool) -> Tensor:
    """The std, (steps, d), of the median of `members`, (members, steps, d)."""
    steps = members.shape[1]
    margin, least_power = ON_NEW_GROUND if new_ground else ON_OLD_GROUND
    error = _extend(SELECTION_MARGIN * backtest_error, steps, least_power, MOST_POWER)
    # A lost forecast is wrong by about as much as the series moves, so extrapolated growth stops there.
    lost = torch.maximum(_extend(change, steps, 0.0, 1.0), SELECTION_MARGIN * backtest_error.amax(0))
    # The quantile of one std, which one member that runs away does not move.
    disagreement = (members - members.quantile(0.5, dim=0)).abs().quantile(0.68, dim=0)
    return margin * torch.hypot(torch.minimum(error, lost), disagreement.cummax(0).values)


def _extend(curve: Tensor, steps: int, least_power: float, most_power: float) -> Tensor:
    """The running maximum of `curve`, continued to `steps` leads by the power law of its second half."""
    curve = curve.cummax(0).values
    known = len(curve)
    power = torch.log2(curve[-1] / curve[(known - 1) // 2]).nan_to_num(0.0).clamp(least_power, most_power)
    leads = torch.arange(known, max(known, steps), dtype=curve.dtype, device=curve.device) + 1
    return torch.cat([curve[:steps], curve[-1] * (leads[:, None] / known) ** power])
