"""`WeightedBernoulliMixture`: the mixture as a scikit-learn estimator."""

import math
from collections.abc import Callable
from typing import Any, Self

import dask.array as da
import numpy as np
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils.validation import check_is_fitted, check_random_state

from dask_sbc.errors import SbcError
from dask_sbc.flows.mixture.em import Plan, fit_mixture
from dask_sbc.flows.mixture.partitions import Partitions, as_masks
from dask_sbc.media.source import Location
from dask_sbc.shapes.mixture import Mixture, posterior
from dask_sbc.shapes.packed import Projection
from dask_sbc.store.arrays import load_arrays
from dask_sbc.store.folder import Folder
from dask_sbc.store.masks import shape_text
from dask_sbc.store.shape_model import read_fitted, read_prototypes


class WeightedBernoulliMixture(DensityMixin, BaseEstimator):
    """A mixture of Bernoulli prototypes for binary masks, in which each pixel counts by its weight.

    Masks are a NumPy, Dask or zarr array of shape (n, ...), or a masks store or its path. The work runs on the
    current Dask client, or else on Dask's threads, and its result does not depend on chunks or workers.
    Methods that answer for each mask return a lazy Dask array for a Dask array, and a NumPy array otherwise.

    Parameters
    ----------
    n_components
        The number of prototypes, K.
    pixel_weights
        "variance" for each pixel's variance over the training masks, "uniform" for the plain mixture, or an array
        of a mask's shape.
    n_init
        The number of starts, of which the most likely is kept.
    max_iter, tol
        A start ends after `max_iter` iterations, or when the mean log-likelihood gains less than `tol`.
    random_state
        Seeds the starts and `sample`.

    Attributes
    ----------
    weights_, means_, pixel_weights_
        π (K,) in falling order, μ (K, ...) and v (...).
    history_, n_iter_, converged_
        The mean log-likelihood, with its smoothing term, at each iteration of the best start, and how that ended.

    Examples
    --------
    >>> masks = np.array([[1, 1, 0, 0]] * 6 + [[0, 0, 1, 1]] * 3)
    >>> WeightedBernoulliMixture(2).fit(masks).predict(masks)
    array([0, 0, 0, 0, 0, 0, 1, 1, 1])
    """

    def __init__(
        self,
        n_components: int = 8,
        *,
        pixel_weights: Any = "variance",
        n_init: int = 1,
        max_iter: int = 100,
        tol: float = 1e-3,
        random_state: Any = 0,
    ) -> None:
        self.n_components, self.pixel_weights, self.n_init = n_components, pixel_weights, n_init
        self.max_iter, self.tol, self.random_state = max_iter, tol, random_state

    @classmethod
    def load(cls, location: Location) -> Self:
        """The model that `dask-sbc shapes fit` wrote."""
        folder = Folder.at(location)
        fitted = read_fitted(folder)
        options = {name: getattr(fitted.fitting, name) for name in ("pixel_weights", "n_init", "max_iter", "tol")}
        model = cls(fitted.components, random_state=fitted.fitting.seed, **options)
        mixture = Mixture(*read_prototypes(folder), *load_arrays(folder, "pixel_weights"))
        return model._adopt(mixture, fitted.shape, np.array(fitted.history), fitted.converged)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the mixture to the masks `X` by EM. `y` is ignored."""
        seed = seed_of(self.random_state)
        plan = Plan(self.n_components, self.pixel_weights, self.n_init, self.max_iter, self.tol, seed)
        parts = Partitions.of(as_masks(X)).held()
        em_state = fit_mixture(parts, plan)
        return self._adopt(em_state.mixture, parts.shape, np.array(em_state.history), em_state.converged)

    def fit_predict(self, X: Any, y: Any = None) -> Any:
        """Fit, and give each mask's component."""
        return self.fit(X).predict(X)

    def predict(self, X: Any) -> Any:
        """Each mask's most probable component, (n,)."""
        return self._for_each(X, _components, self._mixture(), np.intp)

    def predict_proba(self, X: Any) -> Any:
        """The responsibilities, (n, K)."""
        return self._for_each(X, _responsibilities, self._mixture(), np.float64, len(self.weights_))

    def score_samples(self, X: Any) -> Any:
        """The log of each mask's factor in Eq. 3, in nats. It is normalised only under uniform weights."""
        return self._for_each(X, _likelihoods, self._mixture(), np.float64)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`. To compare models of other pixel weights or K, use `code_length`."""
        return float(self.score_samples(X).mean())

    def code_length(self, X: Any) -> Any:
        """Each mask's length in bits under the plain mixture of `weights_` and `means_`. This is a real code."""
        return self._for_each(X, _likelihoods, self._mixture().plain(), np.float64) / -math.log(2)

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Masks (n_samples, ...) drawn from the plain mixture, and the component of each."""
        check_is_fitted(self)
        if n_samples < 1:
            raise SbcError(f"n_samples must be at least 1, not {n_samples}")
        rng = np.random.default_rng(seed_of(self.random_state))
        components = rng.choice(len(self.weights_), n_samples, p=self.weights_)
        return np.stack([rng.random(self.means_.shape[1:]) < self.means_[k] for k in components]), components

    def _adopt(self, mixture: Mixture, shape: tuple[int, ...], history: np.ndarray, converged: bool) -> Self:
        self.weights_, self.means_ = mixture.weights, mixture.means.reshape(-1, *shape)
        self.pixel_weights_, self.n_features_in_ = mixture.pixel_weights.reshape(shape), math.prod(shape)
        self.history_, self.n_iter_, self.converged_ = history, len(history), converged
        return self

    def _mixture(self) -> Mixture:
        check_is_fitted(self)
        return Mixture(self.weights_, self.means_.reshape(len(self.weights_), -1), self.pixel_weights_.ravel())

    def _for_each(self, X: Any, function: Callable[..., np.ndarray], mixture: Mixture, dtype: Any, *width: int) -> Any:
        masks = as_masks(X)
        if masks.shape[1:] != self.means_.shape[1:]:
            raise SbcError(
                f"masks: have shape {masks.shape}, and the model is of {shape_text(self.means_.shape[1:])} masks; "
                f"give an array of shape (n, {', '.join(map(str, self.means_.shape[1:]))})"
            )
        parts = Partitions.of(masks)
        tasks = parts.map("posterior", function, mixture.log_joint())
        if not isinstance(masks, da.Array):
            return np.concatenate(parts.compute(tasks))
        blocks = [da.from_delayed(task, (size, *width), dtype) for task, size in zip(tasks, parts.sizes, strict=True)]
        return da.concatenate(blocks)


def seed_of(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31 - 1))


def _responsibilities(words: np.ndarray, log_joint: Projection) -> np.ndarray:
    return posterior(words, log_joint)[0]


def _likelihoods(words: np.ndarray, log_joint: Projection) -> np.ndarray:
    return posterior(words, log_joint)[1]


def _components(words: np.ndarray, log_joint: Projection) -> np.ndarray:
    return np.asarray(log_joint(words).argmax(axis=1))
