"""`WeightedBernoulliMixture`: the mixture as a scikit-learn estimator."""

import math
import warnings
from collections.abc import Callable
from typing import Any, Self

import dask.array as da
import numpy as np
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data

from dask_sbc.errors import SbcError
from dask_sbc.flows.mixture.em import NOT_CONVERGED, Plan, fit_mixture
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
    n_components : int
        The number of prototypes, K.
    pixel_weights : {"variance", "uniform"} or array_like
        Each pixel's variance over the training masks, 1 for the plain mixture, or an array of a mask's shape.
    n_init : int
        The number of initialisations, of which the most likely result is kept.
    max_iter : int
        The most EM iterations for each initialisation.
    tol : float
        EM stops when the log-likelihood changes by less than this, in nats a mask.
    random_state : int, RandomState or None
        Seeds the initialisations and `sample`.

    Attributes
    ----------
    weights_ : (K,) ndarray
        The mixing weights π, in falling order.
    means_ : (K, ...) ndarray
        The prototypes μ: the probability that each pixel is on.
    pixel_weights_ : ndarray
        The weights v, in a mask's shape.
    history_ : (n_iter_,) ndarray
        The log-likelihood with its smoothing term at each iteration of the best initialisation, in nats a mask.
    n_iter_ : int
    converged_ : bool
        If it is false and `tol` is above 0, `fit` has raised a `ConvergenceWarning`.
    n_features_in_ : int
        The pixels of a mask.
    feature_names_in_ : ndarray
        The column names, if `fit` was given a DataFrame. Later calls must have the same.

    Examples
    --------
    >>> import numpy as np
    >>> import dask_sbc as sbc
    >>> masks = np.array([[1, 1, 0, 0]] * 6 + [[0, 0, 1, 1]] * 3)
    >>> model = sbc.WeightedBernoulliMixture(2, pixel_weights="uniform").fit(masks)
    >>> model.predict(masks)
    array([0, 0, 0, 0, 0, 0, 1, 1, 1])

    An unusual mask takes more bits.

    >>> model.code_length([[1, 1, 0, 0], [1, 0, 1, 0]]).round()
    array([ 1., 11.])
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
        """Return the fitted estimator in a store that `dask-sbc shapes fit` wrote."""
        folder = Folder.at(location)
        fitted = read_fitted(folder)
        options = {name: getattr(fitted.fitting, name) for name in ("pixel_weights", "n_init", "max_iter", "tol")}
        model = cls(fitted.components, random_state=fitted.fitting.seed, **options)
        mixture = Mixture(*read_prototypes(folder), *load_arrays(folder, "pixel_weights"))
        return model._adopt(mixture, fitted.shape, np.array(fitted.history), fitted.converged)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the mixture to the masks `X` (n, ...) by EM, and return the estimator. `y` is ignored."""
        seed = seed_of(self.random_state)
        plan = Plan(self.n_components, self.pixel_weights, self.n_init, self.max_iter, self.tol, seed)
        partitions = Partitions.of(as_masks(X)).persisted()
        em_state = fit_mixture(partitions, plan)
        self._check_names(X, reset=True)
        if not em_state.converged and self.tol > 0:
            warnings.warn(NOT_CONVERGED.format(self.max_iter), ConvergenceWarning, stacklevel=2)
        return self._adopt(em_state.mixture, partitions.shape, np.array(em_state.history), em_state.converged)

    def fit_predict(self, X: Any, y: Any = None) -> Any:
        """Fit the mixture, and return each mask's most probable component, (n,)."""
        return self.fit(X).predict(X)

    def predict(self, X: Any) -> Any:
        """Each mask's most probable component, (n,)."""
        return self._for_each(X, _components, self._mixture(), np.intp)

    def predict_proba(self, X: Any) -> Any:
        """The probability of each component given each mask, (n, K)."""
        return self._for_each(X, _responsibilities, self._mixture(), np.float64, len(self.weights_))

    def score_samples(self, X: Any) -> Any:
        """Each mask's weighted log-likelihood in nats, (n,). It is normalised only under uniform pixel weights."""
        return self._for_each(X, _likelihoods, self._mixture(), np.float64)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`. To compare models of other pixel weights or K, use `code_length`."""
        return float(self.score_samples(X).mean())

    def code_length(self, X: Any) -> Any:
        """Each mask's code length in bits, (n,): −log2 of its probability under the unweighted mixture."""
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

    def _check_names(self, X: Any, reset: bool) -> None:
        """Record or compare a DataFrame's column names. Masks have any number of axes, so their shape is left to us."""
        try:
            validate_data(self, X, reset=reset, skip_check_array=True, ensure_2d=False)
        except ValueError as error:
            raise SbcError(str(error)) from None

    def _mixture(self) -> Mixture:
        check_is_fitted(self)
        return Mixture(self.weights_, self.means_.reshape(len(self.weights_), -1), self.pixel_weights_.ravel())

    def _for_each(self, X: Any, function: Callable[..., np.ndarray], mixture: Mixture, dtype: Any, *width: int) -> Any:
        self._check_names(X, reset=False)
        masks = as_masks(X)
        if masks.shape[1:] != self.means_.shape[1:]:
            raise SbcError(
                f"masks: have shape {masks.shape}, and the model is of {shape_text(self.means_.shape[1:])} masks; "
                f"give an array of shape (n, {', '.join(map(str, self.means_.shape[1:]))})"
            )
        partitions = Partitions.of(masks)
        tasks = partitions.map("posterior", function, mixture.log_joint())
        if not isinstance(masks, da.Array):
            return np.concatenate(partitions.compute(tasks))
        blocks = [
            da.from_delayed(task, (size, *width), dtype) for task, size in zip(tasks, partitions.sizes, strict=True)
        ]
        return da.concatenate(blocks)


def seed_of(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31 - 1))


def _responsibilities(words: np.ndarray, log_joint: Projection) -> np.ndarray:
    return posterior(words, log_joint)[0]


def _likelihoods(words: np.ndarray, log_joint: Projection) -> np.ndarray:
    return posterior(words, log_joint)[1]


def _components(words: np.ndarray, log_joint: Projection) -> np.ndarray:
    return np.asarray(log_joint(words).argmax(axis=1))
