"""The picture of a shape model: its prototypes, their weights, the pixel weights and the convergence."""

import numpy as np
from PIL import Image

from dask_sbc.media.charts import arranged, chart, grey_panel
from dask_sbc.media.encoding import picture_bytes
from dask_sbc.store.arrays import load_arrays
from dask_sbc.store.folder import Folder
from dask_sbc.store.shape_model import Fitted, read_fitted, read_prototypes

PICTURE = "prototypes.png"
_MOST_SHOWN, _SLICES, _WIDTH = 64, 4, 1120


def draw_model(location: str) -> str:
    """Write the picture into the model's store, and return its URL."""
    folder = Folder.at(location)
    fitted, (weights, means) = read_fitted(folder), read_prototypes(folder)
    columns = 8 if means.ndim == 3 else 3
    size = _WIDTH // columns, 164
    shown = [grey_panel(f"{k}: {weights[k]:.1%}", _flat(mean), 1, size) for k, mean in enumerate(means[:_MOST_SHOWN])]
    rows = [shown[start : start + columns] for start in range(0, len(shown), columns)]
    charts = _charts(fitted, weights, load_arrays(folder, "pixel_weights")[0])
    folder.write(PICTURE, picture_bytes(arranged([*rows, charts]), "PNG"))
    return folder.child(PICTURE)


def _flat(values: np.ndarray) -> np.ndarray:
    """Make a prototype 2-D: a volume becomes a row of a few of its slices."""
    if values.ndim == 2:
        return values
    return np.hstack(list(values[np.unique(np.linspace(0, len(values) - 1, _SLICES).round().astype(int))]))


def _charts(fitted: Fitted, weights: np.ndarray, pixel_weights: np.ndarray) -> list[Image.Image]:
    iteration = "iteration" if fitted.converged else "iteration (not converged)"
    charts = [
        grey_panel(f"Pixel weights, 0 to {pixel_weights.max():.2f}", _flat(pixel_weights), pixel_weights.max()),
        chart("Weights", "component", list(enumerate(weights)), bars=True),
        chart(f"Mean log-likelihood of {fitted.masks:,} masks", iteration, list(enumerate(fitted.history, 1))),
    ]
    if fitted.held_out_bits:
        charts.append(chart("Held-out bits", f"K (chosen: {fitted.components})", fitted.held_out_bits))
    return charts
