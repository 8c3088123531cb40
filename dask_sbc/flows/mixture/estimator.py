"""`WeightedBernoulliMixture`: the mixture as a scikit-learn estimator.

Pickles name this module and the class, so both names must stay importable.
"""

import hashlib
import math
import os
import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any, Self

import dask.array as da
import numpy as np
import zarr
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data

from dask_sbc.errors import SbcError
from dask_sbc.flows.mixture.em import NOT_CONVERGED, EMOptions, EMState, Partitions, fit_mixture
from dask_sbc.flows.mixture.models import PICTURE, draw_model, seed_of
from dask_sbc.media.source import Location
from dask_sbc.shapes.mixture import Mixture, posterior
from dask_sbc.shapes.packed import LinearMap
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.shapes import Masks, MixtureOptions, MixtureSummary, ShapeModel, ShapeModelManifest, shape_text
from dask_sbc.store.writer import writing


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
    n_samples_fit_ : int
        The number of training masks.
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
        """Return the fitted estimator in a store that `save` or `dask-sbc shapes fit` wrote."""
        summary, weights, means, pixel_weights = ShapeModel.read(Folder.at(location))
        options = summary.options
        model = cls(summary.components, n_init=options.n_init, max_iter=options.max_iter, tol=options.tol)
        model.pixel_weights = pixel_weights if options.pixel_weights == "custom" else options.pixel_weights
        model.random_state = options.seed
        if summary.feature_names is not None:
            model.feature_names_in_ = np.array(summary.feature_names, object)
        state = EMState(Mixture(weights, means, pixel_weights), tuple(summary.history), summary.converged)
        return model._set_fitted(state, summary.masks, summary.shape)

    def save(self, location: Location, *, overwrite: bool = False) -> None:
        """Write the fitted model as the store that `dask-sbc shapes fit` writes.

        Parameters
        ----------
        location
            A new or empty folder, or a shape model.
        overwrite
            Replace a different model. That stays readable until this one is complete, also if writing fails.
        """
        mixture, folder, count = self._mixture(), Folder.at(location), len(self.weights_)
        weighting = self.pixel_weights if isinstance(self.pixel_weights, str) else "custom"
        seed = int(self.random_state) if isinstance(self.random_state, Integral) else None
        options = MixtureOptions(count, weighting, int(self.n_init), int(self.max_iter), float(self.tol), seed)
        masks, shape = getattr(self, "n_samples_fit_", None), self.means_.shape[1:]  # older pickles lack the number
        names = list(map(str, self.feature_names_in_)) if hasattr(self, "feature_names_in_") else None
        facts: Any = options, masks, shape, count, bool(self.converged_), self.history_.tolist(), [], names
        key = key_of(facts, [hashlib.sha256(array.tobytes()).hexdigest() for array in vars(mixture).values()])
        model = ShapeModel.of(MixtureSummary(key, *facts), mixture)
        with writing(folder, ShapeModelManifest()) as writer:
            if writer.manifest.fitted and writer.manifest.fitted.key != key and not overwrite:
                raise SbcError(f"{folder}: holds another shape model; pass overwrite=True, or another location")
            model.write(writer)
            folder.write(PICTURE, draw_model(model))

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the mixture to the masks `X` (n, ...) by EM, and return the estimator. `y` is ignored."""
        seed = seed_of(self.random_state)
        options = EMOptions(self.n_components, self.pixel_weights, self.n_init, self.max_iter, self.tol, seed)
        partitions = Partitions.of(_as_masks(X)).persisted()
        state = fit_mixture(partitions, options)
        self._check_names(X, reset=True)
        if not state.converged and self.tol > 0:
            warnings.warn(NOT_CONVERGED.format(self.max_iter), ConvergenceWarning, stacklevel=2)
        return self._set_fitted(state, sum(partitions.sizes), partitions.shape)

    def fit_predict(self, X: Any, y: Any = None) -> Any:
        """Fit the mixture, and return each mask's most probable component, (n,)."""
        return self.fit(X).predict(X)

    def predict(self, X: Any) -> Any:
        """Each mask's most probable component, (n,)."""
        return self._map_masks(X, _components, self._mixture(), np.intp)

    def predict_proba(self, X: Any) -> Any:
        """The probability of each component given each mask, (n, K)."""
        return self._map_masks(X, _responsibilities, self._mixture(), np.float64, len(self.weights_))

    def score_samples(self, X: Any) -> Any:
        """Each mask's weighted log-likelihood in nats, (n,). It is normalised only under uniform pixel weights."""
        return self._map_masks(X, _likelihoods, self._mixture(), np.float64)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`. To compare models of other pixel weights or K, use `code_length`."""
        return float(self.score_samples(X).mean())

    def code_length(self, X: Any) -> Any:
        """Each mask's code length in bits, (n,): −log2 of its probability under the unweighted mixture."""
        return self._map_masks(X, _likelihoods, self._mixture().plain(), np.float64) / -math.log(2)

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Masks (n_samples, ...) drawn from the plain mixture, and the component of each."""
        check_is_fitted(self)
        if n_samples < 1:
            raise SbcError(f"n_samples must be at least 1, not {n_samples}")
        rng = np.random.default_rng(seed_of(self.random_state))
        components = rng.choice(len(self.weights_), n_samples, p=self.weights_)
        return np.stack([rng.random(self.means_.shape[1:]) < self.means_[k] for k in components]), components

    def _set_fitted(self, state: EMState, masks: int | None, shape: tuple[int, ...]) -> Self:
        self.weights_, self.means_ = state.mixture.weights, state.mixture.means.reshape(-1, *shape)
        self.pixel_weights_ = state.mixture.pixel_weights.reshape(shape)
        self.n_samples_fit_, self.n_features_in_ = masks, math.prod(shape)
        self.history_, self.n_iter_, self.converged_ = np.array(state.history), len(state.history), state.converged
        return self

    def _check_names(self, X: Any, reset: bool) -> None:
        """Record or compare a DataFrame's column names. scikit-learn cannot check the shape of masks of many axes."""
        try:
            validate_data(self, X, reset=reset, skip_check_array=True, ensure_2d=False)
        except ValueError as error:
            raise SbcError(str(error)) from None

    def _mixture(self) -> Mixture:
        check_is_fitted(self)
        return Mixture(self.weights_, self.means_.reshape(len(self.weights_), -1), self.pixel_weights_.ravel())

    def _map_masks(self, X: Any, function: Callable[..., np.ndarray], mixture: Mixture, dtype: Any, *width: int) -> Any:
        self._check_names(X, reset=False)
        masks = _as_masks(X)
        if masks.shape[1:] != self.means_.shape[1:]:
            raise SbcError(
                f"masks: have shape {masks.shape}, and the model is of {shape_text(self.means_.shape[1:])} masks; "
                f"give an array of shape (n, {', '.join(map(str, self.means_.shape[1:]))})"
            )
        partitions = Partitions.of(masks)
        tasks = partitions.map("posterior", function, mixture.log_joint())
        if not isinstance(masks, da.Array):
            return np.concatenate(partitions.compute(tasks))
        shapes = [(size, *width) for size in partitions.sizes]
        return da.concatenate([da.from_delayed(task, shape, dtype) for task, shape in zip(tasks, shapes, strict=True)])


def _as_masks(given: Any) -> Any:
    """Check an array, a masks store or its path, and return a sliceable array (n, ...) without loading it."""
    if isinstance(given, str | os.PathLike):
        given = Masks(given)
    if isinstance(given, Masks):
        return given.array
    if issparse(given._meta if isinstance(given, da.Array) else given):
        raise SbcError("masks: sparse input is not taken; make it dense, as with toarray()")
    if isinstance(given, zarr.Group) and "masks" in given:
        given = given["masks"]
    if isinstance(given, da.Array):
        given = given.copy().compute_chunk_sizes() if np.isnan(given.shape).any() else given
    elif not isinstance(given, zarr.Array):
        try:
            given = np.asarray(given)
        except ValueError:
            raise SbcError("masks: have several sizes; bring them to one with `masks ingest --shape`") from None
    if given.ndim < 2 or 0 in given.shape:
        raise SbcError(f"masks: an array of shape {given.shape} holds no masks; give one of shape (n, ...)")
    return given


def _responsibilities(words: np.ndarray, log_joint: LinearMap) -> np.ndarray:
    return posterior(words, log_joint)[0]


def _likelihoods(words: np.ndarray, log_joint: LinearMap) -> np.ndarray:
    return posterior(words, log_joint)[1]


def _components(words: np.ndarray, log_joint: LinearMap) -> np.ndarray:
    return log_joint(words).argmax(axis=1)
