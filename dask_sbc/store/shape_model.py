"""The shape model store: the mixture's weights, prototypes and pixel weights, and how it was fitted."""

from typing import ClassVar, NamedTuple

import msgspec
import numpy as np

from dask_sbc.errors import SbcError, attempt
from dask_sbc.shapes.mixture import Mixture
from dask_sbc.store.arrays import load_arrays, save_arrays
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import read_manifest
from dask_sbc.store.masks import shape_text
from dask_sbc.store.records import Key, Positive
from dask_sbc.store.writer import Writer

ARRAYS = "weights", "means", "pixel_weights"
BACKUP = "backup"


class MixtureOptions(msgspec.Struct, frozen=True):
    """The options of a fit. Without `components`, K is chosen by held-out code length.

    An estimator's array of pixel weights is stored as "custom", and a `random_state` that is no number as None.
    """

    components: int | None
    pixel_weights: str
    n_init: int
    max_iter: int
    tol: float
    seed: int | None


class MixtureSummary(msgspec.Struct, frozen=True, omit_defaults=True):
    """The summary of a finished fit. `key` is a hash of its masks and options, or of a saved estimator's values.

    `held_out_bits` has (K, mean bits of a held-out mask) for each K tried. The number of `masks` is unknown to an
    estimator from an earlier release's pickle.
    """

    key: Key
    options: MixtureOptions = msgspec.field(name="fitting")
    masks: Positive | None
    shape: tuple[Positive, ...]
    components: Positive
    converged: bool
    history: list[float]
    held_out_bits: list[tuple[int, float]]
    feature_names: list[str] | None = None


class ShapeModelManifest(msgspec.Struct):
    KIND: ClassVar[str] = "shape model"
    FORMAT_VERSION: ClassVar[int] = 1

    fitted: MixtureSummary | None = None


class ShapeModel(NamedTuple):
    """A fitted mixture: `weights` (K,), `means` (K, *mask shape), and `pixel_weights` in a mask's shape."""

    summary: MixtureSummary
    weights: np.ndarray
    means: np.ndarray
    pixel_weights: np.ndarray

    @classmethod
    def of(cls, summary: MixtureSummary, mixture: Mixture) -> "ShapeModel":
        shape = summary.shape
        return cls(summary, mixture.weights, mixture.means.reshape(-1, *shape), mixture.pixel_weights.reshape(shape))

    @classmethod
    def read(cls, folder: Folder) -> "ShapeModel":
        summary = read_manifest(folder, ShapeModelManifest).fitted
        if summary is None:
            raise SbcError(f"{folder}: is unfinished; run `dask-sbc shapes fit` again to resume it")
        backup = folder / f"{BACKUP}/{summary.key}.npz"
        model = cls(summary, *(backup.read_tables("", *ARRAYS) if backup.exists() else load_arrays(folder, *ARRAYS)))
        if not model._is_valid():
            raise SbcError(f"{folder}: is damaged: its arrays are not the mixture that it describes; fit it again")
        return model

    def write(self, writer: Writer[ShapeModelManifest]) -> None:
        """Replace the store's model. Until the last commit, readers take the earlier model from a backup."""
        folder, shape = writer.folder, self.summary.shape
        if not self._is_valid():
            raise SbcError(f"{folder}: cannot be written: the weights must add up to 1, and no mean may be 0 or 1")
        if writer.manifest.fitted:
            earlier = attempt(ShapeModel.read, folder)
            kept = self if isinstance(earlier, SbcError) else earlier  # the new model stands in for an unreadable one
            folder.write_tables(f"{BACKUP}/{kept.summary.key}.npz", kept._arrays())
            writer.manifest.fitted = kept.summary
            writer.commit()
        for name in ARRAYS:
            folder.remove(name)
        grid = " ".join("tyx"[-len(shape) :] if len(shape) <= 3 else (f"axis_{n}" for n in range(len(shape))))
        axes = {"weights": "component", "means": f"component {grid}", "pixel_weights": grid}
        save_arrays(folder, axes, **self._arrays())
        writer.manifest.fitted = self.summary
        writer.commit()
        folder.remove(BACKUP)

    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in ARRAYS}

    def _is_valid(self) -> bool:
        (summary, weights, means, pixel_weights), count = self, self.summary.components
        fits = (weights.shape, means.shape, pixel_weights.shape) == ((count,), (count, *summary.shape), summary.shape)
        return bool(fits and (weights > 0).all() and np.isclose(weights.sum(), 1) and (abs(means - 0.5) < 0.5).all())


def model_facts(_: Folder, manifest: ShapeModelManifest) -> dict[str, object]:
    """What `dask-sbc info` shows of a shape model."""
    summary = manifest.fitted
    if summary is None:
        return {"state": "unfinished; run the fit again"}
    return {
        "components": summary.components,
        "shape": shape_text(summary.shape),
        "masks": summary.masks or "unknown",
        "pixel weights": summary.options.pixel_weights,
        "iterations": f"{len(summary.history)}, {'converged' if summary.converged else 'not converged'}",
    }
