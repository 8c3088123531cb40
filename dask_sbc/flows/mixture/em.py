"""Distributed EM: workers compute the statistics of their partitions, and only those and the parameters travel."""

import logging
import math
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np

from dask_sbc.errors import SbcError
from dask_sbc.flows.mixture.partitions import Partitions
from dask_sbc.shapes.mixture import Mixture, expect, maximise, total_likelihood
from dask_sbc.shapes.packed import WHOLE
from dask_sbc.shapes.start import InitialStatistics, start
from dask_sbc.store.masks import shape_text

logger = logging.getLogger(__name__)
MOST_COMPONENTS = 64
_CANDIDATE_COMPONENTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, MOST_COMPONENTS)
NOT_CONVERGED = "EM has not converged after {} iterations; allow more, or raise the tolerance"
_HELD_OUT = 0.2
_MIN_GAIN = 0.002  # of the code length
_PATIENCE = 2


@dataclass(frozen=True)
class Plan:
    """The checked settings of one fit, as `WeightedBernoulliMixture` describes them."""

    components: int
    pixel_weights: Any
    n_init: int
    max_iter: int
    tol: float
    seed: int

    def __post_init__(self) -> None:
        for name, value in ("n_components", self.components), ("n_init", self.n_init), ("max_iter", self.max_iter):
            if not isinstance(value, Integral) or value < 1:
                raise SbcError(f"{name} must be a whole number of at least 1, not {value!r}")
        if not isinstance(self.tol, Real) or not self.tol >= 0:
            raise SbcError(f"tol must be 0 or more, not {self.tol!r}")
        if isinstance(self.pixel_weights, str) and self.pixel_weights not in ("variance", "uniform"):
            raise SbcError(f"pixel_weights must be 'variance', 'uniform' or an array, not {self.pixel_weights!r}")


@dataclass(frozen=True)
class EMState:
    """Parameters and log-likelihood history of one EM initialisation.

    `history` has each iteration's smoothed log-likelihood, in nats a mask.
    """

    mixture: Mixture
    history: tuple[float, ...] = ()
    converged: bool = False


class Checkpoint(Protocol):
    """Storage for the state of each named initialisation, from which an interrupted fit resumes."""

    def resume(self, name: str) -> EMState | None: ...

    def record(self, name: str, em_state: EMState) -> None: ...


def initial_statistics(partitions: Partitions, components: int) -> InitialStatistics:
    initial: InitialStatistics = partitions.sum("survey", InitialStatistics.of, partitions.pixels, components)
    return initial


def fit_mixture(
    partitions: Partitions, plan: Plan, checkpoint: Checkpoint | None = None, label: str = "masks", advise: bool = True
) -> EMState:
    """Run EM from each initialisation and return the most likely result, its components by falling weight.

    With `advise`, warn of components that are not needed.
    """
    initial = initial_statistics(partitions, plan.components)
    if plan.components > len(initial.keys):
        raise SbcError(
            f"{label}: {plan.components} components need as many distinct masks, and there are {len(initial.keys)}; "
            "ask for fewer components, or add masks"
        )
    best = _best_start(partitions, initial, plan, checkpoint, "fit")
    order = np.argsort(-best.mixture.weights, kind="stable")
    mixture = replace(best.mixture, weights=best.mixture.weights[order], means=best.mixture.means[order])
    if advise and len(redundant := np.flatnonzero(mixture.redundant(initial.masks))):
        logger.warning("components %s are empty or repeat another; fewer would do", ", ".join(map(str, redundant)))
    return replace(best, mixture=mixture)


def choose_components(partitions: Partitions, plan: Plan, checkpoint: Checkpoint) -> tuple[int, dict[int, float]]:
    """Choose K by held-out code length. Returns K, and the mean bits of a held-out mask for each K tried."""
    training, held_out = partitions.split(_HELD_OUT)
    chosen, bits = 1, dict[int, float]()
    if not sum(held_out.sizes):
        return chosen, bits
    initial = initial_statistics(training, MOST_COMPONENTS)
    for components in _CANDIDATE_COMPONENTS:
        if components > len(initial.keys) or sum(tried > chosen for tried in bits) == _PATIENCE:
            break
        em_state = _best_start(training, initial, replace(plan, components=components), checkpoint, "trial")
        nats = held_out.sum("code", total_likelihood, em_state.mixture.plain().log_joint()) / WHOLE
        bits[components] = -nats / math.log(2) / sum(held_out.sizes)
        logger.info("K = %d: %.1f bits a held-out mask", components, bits[components])
        if bits[components] < (1 - _MIN_GAIN) * bits[chosen]:
            chosen = components
    if chosen == MOST_COMPONENTS:
        logger.warning("held-out masks were still getting shorter at K = %d; ask for more with -k", chosen)
    return chosen, bits


def _best_start(
    partitions: Partitions, initial: InitialStatistics, plan: Plan, checkpoint: Checkpoint | None, stage: str
) -> EMState:
    pixel_weights, best = _pixel_weights(plan.pixel_weights, initial, partitions.shape), None
    for attempt in range(plan.n_init):
        name, rng = f"{stage}-k{plan.components}-start{attempt + 1}", np.random.default_rng([plan.seed, attempt])
        em_state = (checkpoint and checkpoint.resume(name)) or EMState(
            start(initial, plan.components, pixel_weights, rng)
        )
        while not em_state.converged and len(em_state.history) < plan.max_iter:
            em_state = _iterate(partitions, em_state, plan.tol)
            if checkpoint:
                checkpoint.record(name, em_state)
        if best is None or em_state.history[-1] > best.history[-1]:
            best = em_state
    assert best is not None
    return best


def _iterate(partitions: Partitions, em_state: EMState, tol: float) -> EMState:
    statistics = partitions.sum("em", expect, em_state.mixture.log_joint())
    likelihood = (statistics.likelihood / WHOLE + em_state.mixture.smoothing_term()) / sum(partitions.sizes)
    converged = bool(em_state.history) and abs(likelihood - em_state.history[-1]) < tol
    return EMState(maximise(statistics, em_state.mixture.pixel_weights), (*em_state.history, likelihood), converged)


def _pixel_weights(choice: Any, initial: InitialStatistics, shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(choice, str):
        return initial.variances if choice == "variance" else np.ones(len(initial.on))
    weights = np.array(choice, np.float64)
    if weights.shape not in (shape, initial.on.shape):
        raise SbcError(
            f"pixel_weights: has shape {weights.shape}, and the masks are {shape_text(shape)}; give one for each pixel"
        )
    if not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
        raise SbcError(
            f"pixel_weights: runs from {weights.min():g} to {weights.max():g}; "
            "give finite weights, none negative and not all 0"
        )
    return weights.ravel()
