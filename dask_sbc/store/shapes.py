"""The masks store, which has a boolean array (n, ...) and each mask's origin, and the shape model store."""

import os
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np

from dask_sbc.errors import SbcError
from dask_sbc.media.source import Source, escape_name
from dask_sbc.shapes.mixture import Mixture
from dask_sbc.store.arrays import StoredArray, load_arrays, rows_per_chunk, save_arrays
from dask_sbc.store.failures import WithFailures
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import kind_of, read_manifest
from dask_sbc.store.records import Key, Positive
from dask_sbc.store.writer import Writer

ARRAYS = "weights", "means", "pixel_weights"
_STAGED = "staged"
_MOST_ROWS = 16384


def replace_arrays(
    writer: Writer[Any], names: Sequence[str], write: Callable[[Folder], dict[str, Any]], has_old: bool
) -> None:
    """Commit the arrays that `write` puts into a folder, with the fields of the manifest that it returns.

    Other programs open the arrays by fixed `names`, and object storage cannot rename. So new arrays that replace old
    ones are written to a staging folder, which one commit makes current. Only then are they copied into place.
    """
    finish_replacing(writer)
    folder = data_folder(writer.folder, has_old)
    for name in names:
        folder.remove(name)
    writer.manifest = msgspec.structs.replace(writer.manifest, **write(folder), is_staged=has_old)
    writer.commit()
    finish_replacing(writer)


def finish_replacing(writer: Writer[Any]) -> None:
    """Copy committed arrays from the staging folder into place, and remove that folder."""
    folder, staged = writer.folder, writer.folder / _STAGED
    for name in staged.names() if writer.manifest.is_staged else ():
        folder.remove(name)
        for file in (staged / name).names():  # zarr.json sorts last, so zarr never opens an incomplete array
            folder.write(f"{name}/{file}", staged.read(f"{name}/{file}"))
    writer.manifest.is_staged = False
    writer.commit()
    staged.remove()


def data_folder(store: Folder, is_staged: bool) -> Folder:
    return store / _STAGED if is_staged else store


class MaskOrigin(NamedTuple):
    """A mask's name, and its place in its source's frames and pixels. `x1` and `y1` are not included."""

    name: str
    source: str
    frame: int
    x0: int
    y0: int
    x1: int
    y1: int


class MaskCollection(msgspec.Struct, frozen=True):
    """The number and shape of a store's masks. `key` is a hash of the sources and settings that made them."""

    key: str
    count: Positive
    shape: tuple[Positive, ...]

    def array_in(self, store: Folder) -> StoredArray:
        shape, dtype, axes = (self.count, *self.shape), np.dtype(np.bool_), ("mask", *"tyx"[-len(self.shape) :])
        return StoredArray(store / "masks", shape, dtype, min(_MOST_ROWS, rows_per_chunk(shape, dtype)), axes, "zstd")


class MasksManifest(WithFailures):
    """`failed` lists the sources that the stored masks lack. It changes only with them, and not during a run."""

    KIND: ClassVar[str] = "masks"
    FORMAT_VERSION: ClassVar[int] = 1

    collection: MaskCollection | None = None
    is_staged: bool = False

    def add_failure(self, source: Source, cause: str) -> None:
        pass

    def forget_failure(self, name: str) -> None:
        pass


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def origin_tables(origins: Sequence[MaskOrigin]) -> dict[str, np.ndarray]:
    texts = np.array([[escape_name(text).encode() for text in origin[:2]] for origin in origins])
    return {"texts": texts, "places": np.array([origin[2:] for origin in origins], np.int32)}


def read_origins(folder: Folder, key: str, rows: list[int] | slice = slice(None)) -> list[MaskOrigin]:
    texts, places = (table[rows].tolist() for table in folder.read_tables(key, "texts", "places"))
    return [
        MaskOrigin(name.decode(), source.decode(), *place) for (name, source), place in zip(texts, places, strict=True)
    ]


class Masks:
    """A store of masks. It slices like an array (n, ...), and `failed` gives the cause for each unusable source."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        folder = Folder.at(location)
        if folder.exists() and kind_of(folder) is None:
            raise SbcError(f"{folder}: is not a masks store; make one of it with `dask-sbc masks ingest`")
        manifest = read_manifest(folder, MasksManifest)
        if manifest.collection is None:
            raise SbcError(f"{folder}: is unfinished; run the command that makes it again")
        self.url, self.key, self.failed = folder.url, manifest.collection.key, dict(manifest.failed)
        self._folder = data_folder(folder, manifest.is_staged)
        self.array = manifest.collection.array_in(self._folder)
        self.shape, self.dtype = self.array.shape, self.array.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, selection: Any) -> np.ndarray:
        return self.array[selection]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.array[...], dtype)

    def __repr__(self) -> str:
        return f"<Masks: {len(self)} of {shape_text(self.shape[1:])} at {self.url}>"

    def chunk_origins(self, start: int) -> list[MaskOrigin]:
        """The origins of the chunk whose first mask is `start`."""
        return read_origins(self._folder, f"origins/{start}.npz")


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
    is_staged: bool = False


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
        manifest = read_manifest(folder, ShapeModelManifest)
        if manifest.fitted is None:
            raise SbcError(f"{folder}: is unfinished; run `dask-sbc shapes fit` again to resume it")
        model = cls(manifest.fitted, *load_arrays(data_folder(folder, manifest.is_staged), *ARRAYS))
        if not model._is_valid():
            raise SbcError(f"{folder}: is damaged: its arrays are not the mixture that it describes; fit it again")
        return model

    def write(self, writer: Writer[ShapeModelManifest]) -> None:
        """Store this model. An earlier one stays readable until this one is complete."""
        folder, shape = writer.folder, self.summary.shape
        if not self._is_valid():
            raise SbcError(f"{folder}: cannot be written: the weights must add up to 1, and no mean may be 0 or 1")
        grid = " ".join("tyx"[-len(shape) :] if len(shape) <= 3 else (f"axis_{n}" for n in range(len(shape))))
        axes = {"weights": "component", "means": f"component {grid}", "pixel_weights": grid}

        def save(target: Folder) -> dict[str, Any]:
            save_arrays(target, axes, **{name: getattr(self, name) for name in ARRAYS})
            return {"fitted": self.summary}

        replace_arrays(writer, ARRAYS, save, has_old=writer.manifest.fitted is not None)

    def _is_valid(self) -> bool:
        (summary, weights, means, pixel_weights), count = self, self.summary.components
        fits = (weights.shape, means.shape, pixel_weights.shape) == ((count,), (count, *summary.shape), summary.shape)
        return bool(fits and (weights > 0).all() and np.isclose(weights.sum(), 1) and (abs(means - 0.5) < 0.5).all())
