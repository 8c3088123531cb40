"""The match model p1(d | r): a density around the reference descriptor r.

It is constant on each shell ⌊‖d − r‖⌋ = j, so that a table gives its value. Its profile is a mixture of
Gaussians of many widths, whose weights depend on the kind of r: a still wall repeats closely, a walking leg
loosely, and an exact copy earns more than either.
"""

import math
from functools import cache

import numpy as np
from scipy.special import gammaln, logsumexp

WIDTHS = 2.0 ** np.arange(-0.5, 6.1, 0.5)
"""Standard deviations in descriptor steps, from a near-exact copy to no likeness."""
_LOOSE = 8
_SMOOTHING = 0.02  # share of each kind's weight that is spread over all widths


def log_shell_volumes(dimensions: int) -> np.ndarray:
    """Natural log of the volume of every shell that two byte vectors can fall in."""
    outer = np.arange(1, int(255 * math.sqrt(dimensions)) + 2, dtype=np.float64)
    unit_ball = dimensions / 2 * math.log(math.pi) - gammaln(dimensions / 2 + 1)
    return unit_ball + dimensions * np.log(outer) + np.log1p(-((1 - 1 / outer) ** dimensions))


def _log_profiles(dimensions: int) -> np.ndarray:
    """(widths, shells): each width's log density, normalised over the shells."""
    volumes = log_shell_volumes(dimensions)
    profiles = -0.5 * ((np.arange(len(volumes)) + 0.5) / WIDTHS[:, None]) ** 2
    return profiles - logsumexp(profiles + volumes, axis=1, keepdims=True)


def match_bits(weights: np.ndarray, dimensions: int) -> np.ndarray:
    """The table of −log2 p1, (kinds, shells), for weights (kinds, widths) whose rows sum to 1."""
    log_density = logsumexp(np.log(weights)[:, :, None] + _log_profiles(dimensions), axis=1)
    return (-log_density / math.log(2)).astype(np.float32)


@cache
def loose_match_bits(dimensions: int) -> np.ndarray:
    """−log2 of an even mixture of the wide profiles, for each shell."""
    wide = _log_profiles(dimensions)[WIDTHS >= _LOOSE]
    return np.asarray((logsumexp(wide, axis=0) - math.log(len(wide))) / -math.log(2))


def fit_width_weights(shells: np.ndarray, kinds: np.ndarray, kind_count: int, dimensions: int) -> np.ndarray:
    """Weights (kinds, widths) from the shells of held-out matches and their reference cells' kinds."""
    profiles = _log_profiles(dimensions)
    responsibility = np.exp(profiles - logsumexp(profiles, axis=0))
    counts = np.zeros((kind_count, profiles.shape[1]))
    np.add.at(counts, (kinds, shells), 1)
    weights = counts @ responsibility.T + 1 / len(WIDTHS)
    return (1 - _SMOOTHING) * weights / weights.sum(axis=1, keepdims=True) + _SMOOTHING / len(WIDTHS)
