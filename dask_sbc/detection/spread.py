"""How the scores of good pictures spread upwards, fitted so that a few defects among them do not count."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_UNTRUSTED = 0.2
"""This highest share of a tail counts only as being above the rest."""
_PRIOR_SLOPE, _PRIOR_WEIGHT, _LEAST_SLOPE = 0.12, 3, 0.25
_FURTHER_OUT, _LEAST_IN_TAIL = 5, 30


class Spread(NamedTuple):
    """An exponential tail. A `share` of good pictures lies above `level`, by `slope` on average.

    `weight` is the number of pictures that the slope rests on. A prior slope, a share of the level, counts as three.

    Examples
    --------
    >>> scores = 10 - np.log(np.linspace(0, 1, 1001)[1:])
    >>> round(Spread.fit(scores).exceeded_by(0.02), 1), round(10 - float(np.log(0.02)), 1)
    (13.9, 13.9)
    >>> scores[:50] = 1000  # defects
    >>> round(Spread.fit(scores).exceeded_by(0.02), 1)
    13.9
    """

    level: float
    slope: float
    share: float = 0.5
    weight: float = _PRIOR_WEIGHT

    @classmethod
    def fit(cls, scores: Sequence[float] | np.ndarray, share: float = 0.5) -> "Spread":
        values = np.asarray(scores if len(scores) else [0], np.float64)
        level, cap = np.quantile(values, [1 - share, 1 - _UNTRUSTED * share])
        weight = (1 - _UNTRUSTED) * share * len(scores) + _PRIOR_WEIGHT
        slope = ((values.clip(level, cap) - level).sum() + _PRIOR_WEIGHT * _PRIOR_SLOPE * level) / weight
        return cls(float(level), max(float(slope), _LEAST_SLOPE), share, weight)

    def exceeded_by(self, rate: float) -> float:
        """The score that this share of new good pictures exceeds. It lies further out the less the slope is known."""
        return float(self.level + self.slope * self.weight * ((self.share / rate) ** (1 / self.weight) - 1))


def fitted_threshold(scores: Sequence[float], rate: float) -> float:
    """From the upper half of held-out scores. A low rate also heeds smaller tails, if there are pictures enough."""
    shares = [0.5]
    while (share := shares[-1] / _FURTHER_OUT) * len(scores) >= _LEAST_IN_TAIL and rate <= share / _FURTHER_OUT**2:
        shares.append(share)
    return max(_LEAST_SLOPE, *(Spread.fit(scores, share).exceeded_by(rate) for share in shares))
