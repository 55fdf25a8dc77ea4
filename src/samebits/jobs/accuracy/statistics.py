"""The two formulas that accuracy needs."""

import math
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """At 95%."""
    centre = right + _Z**2 / 2
    spread = _Z * math.sqrt(right * (total - right) / total + _Z**2 / 4)
    return max(centre - spread, 0) / (total + _Z**2), min((centre + spread) / (total + _Z**2), 1)


def mcnemar(fixed: int, broken: int) -> float:
    """The chance of a split at least this uneven, if each change were the toss of a coin."""
    total = fixed + broken
    every = math.lgamma(total + 1) - total * math.log(2)
    logs = (
        every - math.lgamma(k + 1) - math.lgamma(total - k + 1)
        for k in range(min(fixed, broken) + 1)
    )
    return min(2 * math.fsum(map(math.exp, logs)), 1.0)
