"""The picture of a shape model: its prototypes, their weights, the pixel weights and the convergence."""

import io
import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dask_sbc.store.arrays import load_arrays
from dask_sbc.store.folder import Folder
from dask_sbc.store.masks import shape_text
from dask_sbc.store.shape_model import Fitted, read_fitted, read_prototypes

PICTURE = "prototypes.png"
_MOST_SHOWN, _SLICES, _INCHES = 64, 4, 11


def draw_model(location: str) -> str:
    """Write the picture into the model's store, and return its URL."""
    folder = Folder.at(location)
    fitted, (weights, means) = read_fitted(folder), read_prototypes(folder)
    shown = [_flat(mean) for mean in means[:_MOST_SHOWN]]
    aspect = float(np.clip(shown[0].shape[0] / shown[0].shape[1], 0.2, 3))
    columns = min(max(2, round(8 * math.sqrt(aspect))), max(4, len(shown)))
    rows = -(-len(shown) // columns)
    heights = [rows * (min(2.5, _INCHES / columns * aspect) + 0.3) + 0.4, 2.6]
    figure = Figure((_INCHES, sum(heights)), layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=heights)
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    top.suptitle(f"{len(weights)} prototypes of {fitted.masks:,} masks of {shape_text(fitted.shape)}")
    for k, axes in enumerate(top.subplots(rows, columns, squeeze=False).flat):
        axes.set_axis_off()
        if k < len(shown):
            axes.imshow(shown[k], cmap="gray", vmin=0, vmax=1)
            axes.set_title(f"{k}: {weights[k]:.1%}", fontsize=9)
    _draw_charts(bottom, fitted, weights, load_arrays(folder, "pixel_weights")[0])
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    folder.write(PICTURE, buffer.getvalue())
    return folder.child(PICTURE)


def _flat(values: np.ndarray) -> np.ndarray:
    """A volume is shown as a few of its slices in a row."""
    if values.ndim == 2:
        return values
    return np.hstack(list(values[np.unique(np.linspace(0, len(values) - 1, _SLICES).round().astype(int))]))


def _draw_charts(figure: Any, fitted: Fitted, weights: np.ndarray, pixel_weights: np.ndarray) -> None:
    pixels, shares, climb, *choice = figure.subplots(1, 4 if fitted.held_out_bits else 3)
    figure.colorbar(pixels.imshow(_flat(pixel_weights), cmap="magma", vmin=0))
    pixels.set(title="Pixel weights", xticks=[], yticks=[])
    shares.bar(range(len(weights)), weights)
    shares.set(title="Weights", xlabel="component")
    climb.plot(range(1, len(fitted.history) + 1), fitted.history, marker=".")
    climb.set(title="Mean log-likelihood", xlabel="iteration" if fitted.converged else "iteration (not converged)")
    for axes in choice:
        axes.plot(*zip(*fitted.held_out_bits, strict=True), marker=".")
        axes.axvline(fitted.components, color="grey", linestyle=":")
        axes.set(title="Held-out bits", xlabel="K")
    for axes in (shares, climb, *choice):
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
