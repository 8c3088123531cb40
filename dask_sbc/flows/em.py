"""EM over parts: each gives its statistics on a worker, and only the parameters travel."""

import logging
import math
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np

from dask_sbc.errors import SbcError
from dask_sbc.flows.mask_parts import Parts
from dask_sbc.shapes.mixture import Mixture, expect, maximise, total_likelihood
from dask_sbc.shapes.packed import WHOLE
from dask_sbc.shapes.start import Survey, start
from dask_sbc.store.masks import shape_text

logger = logging.getLogger(__name__)
MOST_COMPONENTS = 64
_LADDER = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, MOST_COMPONENTS)
_HELD_OUT = 0.2
_WORTHWHILE = 0.002  # of the code length
_PATIENCE = 2


@dataclass(frozen=True)
class Plan:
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
class Climb:
    """One start as far as it has come. `history` has each iteration's mean smoothed log-likelihood."""

    mixture: Mixture
    history: tuple[float, ...] = ()
    converged: bool = False


class Journal(Protocol):
    """Where climbs are kept from one run to the next."""

    def resume(self, name: str) -> Climb | None: ...

    def record(self, name: str, climb: Climb) -> None: ...


def survey_of(parts: Parts, components: int) -> Survey:
    survey: Survey = parts.sum("survey", Survey.of, parts.pixels, components)
    return survey


def fit_mixture(parts: Parts, plan: Plan, journal: Journal | None = None, label: str = "masks") -> Climb:
    """The best of the plan's starts, with its components in falling order of weight."""
    survey = survey_of(parts, plan.components)
    if plan.components > len(survey.keys):
        raise SbcError(
            f"{label}: {plan.components} components need as many distinct masks, and there are {len(survey.keys)}; "
            "ask for fewer components, or add masks"
        )
    best = _best_climb(parts, survey, plan, journal, "fit")
    order = np.argsort(-best.mixture.weights, kind="stable")
    mixture = replace(best.mixture, weights=best.mixture.weights[order], means=best.mixture.means[order])
    if len(redundant := np.flatnonzero(mixture.redundant(survey.masks))):
        logger.warning("components %s are empty or repeat another; fewer would do", ", ".join(map(str, redundant)))
    if not best.converged and plan.tol > 0:
        logger.warning("EM has not converged after %d iterations; allow more, or raise the tolerance", plan.max_iter)
    return replace(best, mixture=mixture)


def choose_components(parts: Parts, plan: Plan, journal: Journal) -> tuple[int, dict[int, float]]:
    """The K beyond which held-out masks get no shorter, and the mean bits of each K that was tried."""
    training, held_out = parts.split(_HELD_OUT)
    chosen, bits = 1, dict[int, float]()
    if not sum(held_out.sizes):
        return chosen, bits
    survey = survey_of(training, MOST_COMPONENTS)
    for components in _LADDER:
        if components > len(survey.keys) or sum(tried > chosen for tried in bits) == _PATIENCE:
            break
        climb = _best_climb(training, survey, replace(plan, components=components), journal, "trial")
        nats = held_out.sum("code", total_likelihood, climb.mixture.plain().log_joint()) / WHOLE
        bits[components] = -nats / math.log(2) / sum(held_out.sizes)
        logger.info("K = %d: %.1f bits a held-out mask", components, bits[components])
        if bits[components] < (1 - _WORTHWHILE) * bits[chosen]:
            chosen = components
    if chosen == MOST_COMPONENTS:
        logger.warning("held-out masks were still getting shorter at K = %d; ask for more with -k", chosen)
    return chosen, bits


def _best_climb(parts: Parts, survey: Survey, plan: Plan, journal: Journal | None, stage: str) -> Climb:
    pixel_weights, best = _pixel_weights(plan.pixel_weights, survey, parts.shape), None
    for attempt in range(plan.n_init):
        name, rng = f"{stage}-k{plan.components}-start{attempt + 1}", np.random.default_rng([plan.seed, attempt])
        climb = (journal and journal.resume(name)) or Climb(start(survey, plan.components, pixel_weights, rng))
        while not climb.converged and len(climb.history) < plan.max_iter:
            climb = _iterate(parts, climb, plan.tol)
            if journal:
                journal.record(name, climb)
        if best is None or climb.history[-1] > best.history[-1]:
            best = climb
    assert best is not None
    return best


def _iterate(parts: Parts, climb: Climb, tol: float) -> Climb:
    statistics = parts.sum("em", expect, climb.mixture.log_joint())
    likelihood = (statistics.likelihood / WHOLE + climb.mixture.smoothing_term()) / sum(parts.sizes)
    converged = bool(climb.history) and abs(likelihood - climb.history[-1]) < tol
    return Climb(maximise(statistics, climb.mixture.pixel_weights), (*climb.history, likelihood), converged)


def _pixel_weights(choice: Any, survey: Survey, shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(choice, str):
        return survey.variances if choice == "variance" else np.ones(len(survey.on))
    weights = np.array(choice, np.float64)
    if weights.shape not in (shape, survey.on.shape):
        raise SbcError(
            f"pixel_weights: has shape {weights.shape}, and the masks are {shape_text(shape)}; give one for each pixel"
        )
    if not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
        raise SbcError(
            f"pixel_weights: runs from {weights.min():g} to {weights.max():g}; "
            "give finite weights, none negative and not all 0"
        )
    return weights.ravel()
