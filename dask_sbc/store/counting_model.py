"""A counting model: the usual figure of one camera, and the view in which it was learned."""

from typing import ClassVar, NamedTuple

import msgspec
import numpy as np

from dask_sbc.errors import SbcError
from dask_sbc.shapes.figures import Figures
from dask_sbc.shapes.perspective import Perspective
from dask_sbc.store.arrays import load_arrays, save_arrays
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import read_manifest, write_manifest
from dask_sbc.store.records import Key, Positive, Side


class CountingModelManifest(msgspec.Struct, frozen=True):
    """`key` is a hash of the figures. They were learned from so many `lone` ones, in frames of this `size`."""

    KIND: ClassVar[str] = "counting model"
    FORMAT_VERSION: ClassVar[int] = 1

    key: Key
    size: tuple[Side, Side]
    perspective: Perspective
    lone: Positive


class CountingModel(NamedTuple):
    """`view` is the empty scene (y, x, 3)."""

    manifest: CountingModelManifest
    figures: Figures
    view: np.ndarray

    @classmethod
    def read(cls, folder: Folder) -> "CountingModel":
        manifest = read_manifest(folder, CountingModelManifest)
        weights, means, view = load_arrays(folder, "weights", "means", "view")
        if means.ndim != 3 or weights.shape != means.shape[:1] or view.shape != (*manifest.size, 3):
            raise SbcError(f"{folder}: is damaged: its arrays are not the model that it describes")
        return cls(manifest, Figures(manifest.size, manifest.perspective, weights, means), view)

    def write(self, folder: Folder) -> None:
        axes = {"weights": "component", "means": "component row column", "view": "y x c"}
        save_arrays(folder, axes, weights=self.figures.weights, means=self.figures.means, view=self.view)
        write_manifest(folder, self.manifest)


def counting_model_facts(folder: Folder, manifest: CountingModelManifest) -> dict[str, object]:
    rows, columns = manifest.size
    top, bottom = manifest.perspective.height(np.array([0, rows]))
    return {
        "frames": f"{columns}x{rows} pixels",
        "figures": f"{top:.0f} pixels tall at the top, {bottom:.0f} at the bottom",
        "prototypes": len(CountingModel.read(folder).figures.weights),
        "lone figures": manifest.lone,
    }
