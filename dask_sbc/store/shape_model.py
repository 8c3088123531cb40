"""A shape model: the mixture's weights, prototypes and pixel weights, and how it was fitted."""

from typing import ClassVar

import msgspec
import numpy as np

from dask_sbc.errors import SbcError
from dask_sbc.store.arrays import load_arrays
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import read_manifest
from dask_sbc.store.records import Positive


class Fitting(msgspec.Struct, frozen=True):
    """The options of `shapes fit`. Without `components`, K is chosen by held-out code length."""

    components: int | None
    pixel_weights: str
    n_init: int
    max_iter: int
    tol: float
    seed: int


class Fitted(msgspec.Struct, frozen=True):
    """The summary of a finished fit.

    `key` is a hash of its masks and options. `held_out_bits` has (K, mean bits of a held-out mask) for each K tried.
    """

    key: str
    fitting: Fitting
    masks: Positive
    shape: tuple[Positive, ...]
    components: Positive
    converged: bool
    history: list[float]
    held_out_bits: list[tuple[int, float]]


class ShapeModelManifest(msgspec.Struct):
    KIND: ClassVar[str] = "shape model"
    FORMAT_VERSION: ClassVar[int] = 1

    fitted: Fitted | None = None


def read_fitted(folder: Folder) -> Fitted:
    fitted = read_manifest(folder, ShapeModelManifest).fitted
    if fitted is None:
        raise SbcError(f"{folder}: is unfinished; run `dask-sbc shapes fit` again to resume it")
    return fitted


def read_prototypes(folder: Folder) -> tuple[np.ndarray, np.ndarray]:
    """The weights (K,) and the means (K, *mask shape) of a finished model. No mean is 0 or 1."""
    fitted = read_fitted(folder)
    weights, means = load_arrays(folder, "weights", "means")
    fits = weights.shape == (fitted.components,) and means.shape == (fitted.components, *fitted.shape)
    if not (fits and (weights > 0).all() and np.isclose(weights.sum(), 1) and ((means > 0) & (means < 1)).all()):
        raise SbcError(f"{folder}: is damaged: its arrays are not the mixture that it describes; fit it again")
    return weights, means


def model_facts(_: Folder, manifest: ShapeModelManifest) -> dict[str, object]:
    """What `dask-sbc info` shows of a shape model."""
    fitted = manifest.fitted
    if fitted is None:
        return {"state": "unfinished; run the fit again"}
    return {
        "components": fitted.components,
        "shape": "x".join(map(str, fitted.shape)),
        "masks": fitted.masks,
        "pixel weights": fitted.fitting.pixel_weights,
        "iterations": f"{len(fitted.history)}, {'converged' if fitted.converged else 'not converged'}",
    }
