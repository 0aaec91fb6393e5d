"""Error bars of a forecast, from its errors on held-out data and the disagreement of its members."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

BACKTEST_ORIGINS = 16
LONGEST_BACKTEST = 1000
MOST_POWER = 4.0
USUAL_RANGE = 3.0  # of a standardised series
TIP = 0.97  # the share of a path after which its tip begins
# The held-out points also chose the model, so its errors there are on the low side.
SELECTION_MARGIN = 1.25

# What the end of a series does: it goes round its old path, leaves it sideways, or goes on past its tip.
RETRACING, DRIFTING, TRENDING = range(3)


class Caution(NamedTuple):
    """How far to trust the evidence."""

    backtest: float  # the factor on the errors on held-out data
    disagreement: float  # and on that of the members
    least_power: float  # beyond the backtest, a lone model's errors grow at least as this power of the lead


CAUTION = {
    # The members err independently, so their median is better than any of them.
    RETRACING: Caution(backtest=1.0, disagreement=0.45, least_power=0.75),
    DRIFTING: Caution(backtest=1.0, disagreement=1.2, least_power=0.75),
    # The members share the bias of an extrapolation, and it grows at least like a missed curvature.
    TRENDING: Caution(backtest=2.0, disagreement=2.0, least_power=2.0),
}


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


def novelty(series: Tensor, split: int, window: int) -> int:
    """How the last window of `series` lies to the path of the windows in `series[:split]`."""
    window = max(window, 3)
    if split <= window:
        return DRIFTING
    end, count = series[-window:], split - window + 1
    squares = sum((series[k : k + count] - point).square().sum(1) for k, point in enumerate(end))
    assert isinstance(squares, Tensor)
    # The path is straight from each window to the next, which misses the true one by less than its bend.
    lengths = series[:split].diff(dim=0).square().sum(1).unfold(0, window, 1).sum(1)
    along = (squares[:-1] - squares[1:] + lengths) / 2
    share = (along / lengths).nan_to_num(0.0).clamp(0, 1)
    least, nearest = (squares[:-1] - share * (2 * along - share * lengths)).min(0)
    if least <= end.diff(n=2, dim=0).square().sum():
        return RETRACING
    return TRENDING if nearest + 2 >= TIP * count else DRIFTING


def forecast_std(members: Tensor, backtest_error: Tensor, change: Tensor, novelty: int) -> Tensor:
    """The std, (steps, d), of the median of `members`, (members, steps, d)."""
    steps, caution = members.shape[1], CAUTION[novelty]
    if len(members) > 1:  # their disagreement shows how errors grow, better than a power law does
        # The quantile of one std, which one member that runs away does not move.
        disagreement = (members - members.quantile(0.5, dim=0)).abs().quantile(0.68, dim=0).cummax(0).values
        error = _extend(backtest_error, steps, 0.0, 0.0)
        return torch.hypot(caution.backtest * error, caution.disagreement * disagreement)
    error = SELECTION_MARGIN * backtest_error
    # A lost forecast is wrong by about as much as the series moves, so extrapolated growth stops there.
    lost = torch.maximum(_extend(change, steps, 0.0, 1.0), error.amax(0))
    error = torch.minimum(_extend(error, steps, caution.least_power, MOST_POWER), lost)
    # One that runs away from the series takes its error along.
    return caution.backtest * error * (members[0].abs() / (USUAL_RANGE + lost)).clamp(min=1)


def _extend(curve: Tensor, steps: int, least_power: float, most_power: float) -> Tensor:
    """The running maximum of `curve`, continued to `steps` leads by the power law of its second half."""
    curve = curve.cummax(0).values
    known = len(curve)
    power = torch.log2(curve[-1] / curve[(known - 1) // 2]).nan_to_num(0.0).clamp(least_power, most_power)
    leads = torch.arange(known, max(known, steps), dtype=curve.dtype, device=curve.device) + 1
    return torch.cat([curve[:steps], curve[-1] * (leads[:, None] / known) ** power])
