"""Intervals and tests, all at 95%."""

import math
from statistics import NormalDist

from broker.simulation.results import Interval

_Z = NormalDist().inv_cdf(0.975)
_T_SMALL = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764}


def wilson(successes: int, runs: int) -> Interval | None:
    """The score interval of a rate, which stays honest at 0% and 100%."""
    if not runs:
        return None
    centre = (successes + _Z**2 / 2) / (runs + _Z**2)
    half = _Z * math.sqrt(successes * (runs - successes) / runs + _Z**2 / 4) / (runs + _Z**2)
    return _interval(max(0.0, centre - half), min(1.0, centre + half))


def bonett_price(only_a: int, only_b: int, pairs: int) -> Interval:
    """The interval of rate b minus rate a, from paired outcomes."""
    a, b = (only_a + 1) / (pairs + 2), (only_b + 1) / (pairs + 2)
    half = _Z * math.sqrt((a + b - (b - a) ** 2) / (pairs + 2))
    return _interval(max(-1.0, b - a - half), min(1.0, b - a + half))


def mcnemar(only_a: int, only_b: int) -> float:
    """The exact two-sided p-value: the chance that a fair coin splits the disagreements this unevenly."""
    tosses, fewer = only_a + only_b, min(only_a, only_b)
    ways = math.lgamma(tosses + 1) - math.lgamma(fewer + 1) - math.lgamma(tosses - fewer + 1)
    term, tail = math.exp(ways - tosses * math.log(2)), 0.0
    for heads in range(fewer, -1, -1):
        tail += term
        term *= heads / (tosses - heads + 1)
    return float(f"{min(1.0, 2 * tail):.6g}")


def mean_interval(mean: float, deviation: float, count: int) -> Interval:
    """Student's interval of a mean of two or more values, from their sample standard deviation."""
    freedom = count - 1
    # From five degrees of freedom, the Cornish-Fisher expansion is within 0.1% of Student's quantile.
    quantile = _T_SMALL.get(freedom) or (
        _Z
        + (_Z**3 + _Z) / (4 * freedom)
        + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
        + (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / (384 * freedom**3)
    )
    half = quantile * deviation / math.sqrt(count)
    return _interval(mean - half, mean + half)


def _interval(low: float, high: float) -> Interval:
    return Interval(round(low, 6), round(high, 6))
