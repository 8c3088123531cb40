"""What belongs where in a picture: how far each part lies from all that the reference shows at that very place."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

_ACROSS = 16
"""A layout has about this many parts squared. The coarse scale joins two each way."""
MOST_LAYOUTS = 1024
_RIDGE, _LEAST_VARIANCE = 0.05, 0.05
_WHITENING_SAMPLE = 128
_JITTER = 0.1
"""The deviation, in parts, of a Gaussian prior on how far each part may have shifted."""
_PLAY, _CLEARLY = (0, -0.25, 0.25, -0.5, 0.5), 0.6


def layout_shape(cells: Sequence[int]) -> tuple[int, int]:
    """The parts (y, x) of pictures that have about so many cells (y, x). Both are even."""
    rows, columns = (2 * max(1, round(side * min(1, _ACROSS / np.sqrt(np.prod(cells))) / 2)) for side in cells)
    return rows, columns


def layout_of(cells: np.ndarray, shape: Sequence[int], shift: Sequence[float] = (0, 0)) -> np.ndarray:
    """The mean descriptor of each part of a picture's cells (y, x, dimensions), and how a small shift changes it.

    The result is (3, y, x, dimensions): the means, and their changes for _JITTER along x and along y.
    """
    around = _shifted_layouts(cells, shape, *(np.add(along, _PLAY[:3]) for along in shift))
    changes = np.stack([around[0, 2] - around[0, 1], around[2, 0] - around[1, 0]]) * np.float32(_JITTER / 2 / _PLAY[2])
    return np.concatenate([around[:1, 0], changes])


def _shifted_layouts(cells: np.ndarray, shape: Sequence[int], *shifts: Iterable[float]) -> np.ndarray:
    """The means (shifts y, shifts x, y, x, dimensions) under `shifts` along y and x, in parts. Edges repeat."""
    down, across = (
        np.concatenate([_averaging(length, parts, shift) for shift in along])
        for length, parts, along in zip(cells.shape[:2], shape, shifts, strict=True)
    )
    rows = (down @ cells.reshape(len(cells), -1).astype(np.float32)).reshape(len(down), *cells.shape[1:])
    layouts = (across @ rows).reshape(len(down) // shape[0], shape[0], -1, shape[1], cells.shape[-1])
    return np.asarray(layouts.swapaxes(1, 2))


def _averaging(length: int, parts: int, shift: float) -> np.ndarray:
    """The weights (parts, length) of the cells along one axis, by how much of each lies in a part."""
    edges, borders = (np.arange(parts + 1) + shift) * length / parts, np.arange(length + 1.0)
    borders[[0, -1]] = -np.inf, np.inf
    shared = np.minimum(edges[1:, None], borders[1:]) - np.maximum(edges[:-1, None], borders[:-1])
    return np.asarray(shared.clip(0) * parts / length, np.float32)


def _scales(layouts: np.ndarray) -> list[np.ndarray]:
    """Layouts (n, y, x, dimensions) as they are, with 2 x 2 parts joined, and with all joined."""
    count, rows, columns, dimensions = layouts.shape
    coarse = layouts.reshape(count, rows // 2, 2, columns // 2, 2, dimensions).mean(axis=(2, 4))
    return [layouts, coarse, coarse.mean(axis=(1, 2), keepdims=True)]


class _Scale(NamedTuple):
    """Each place's `mean`, and the reference's departures from it, whitened: (y, x, n, dimensions)."""

    mean: np.ndarray
    whitener: np.ndarray
    known: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, parts: np.ndarray, whitener: np.ndarray) -> "_Scale":
        mean = parts.mean(axis=0)
        known = np.ascontiguousarray(((parts - mean) @ whitener).transpose(1, 2, 0, 3))
        return cls(mean, whitener, known, np.square(known).sum(axis=-1))

    def residuals(self, layout: np.ndarray, barred: np.ndarray) -> np.ndarray:
        """From the nearest known part at each place to a layout's (y, x, dimensions), less what jitter explains.

        `barred` pictures do not count.
        """
        whitened, changes = (layout[0] - self.mean) @ self.whitener, np.moveaxis(layout[1:] @ self.whitener, 0, -1)
        # The best shift takes the squares along these axes off a squared distance, with its own cost counted in.
        sizes, turn = np.linalg.eigh(changes.swapaxes(2, 3) @ changes)
        axes = changes @ turn / np.sqrt(1 + sizes.clip(0))[:, :, None]
        products, own = self.known @ np.concatenate([whitened[..., None], axes], axis=3), whitened[:, :, None] @ axes
        costs = self.squares - 2 * products[..., 0]
        for axis in range(axes.shape[3]):
            costs -= np.square(products[..., 1 + axis] - own[..., axis])
        costs[..., barred] = np.inf
        plain = whitened - np.take_along_axis(self.known, costs.argmin(axis=2)[..., None, None], 2)[:, :, 0]
        shares = 1 / (1 + 1 / np.sqrt(1 + sizes.clip(0)))
        return np.asarray(plain - (axes @ (shares * (plain[:, :, None] @ axes)[:, :, 0])[..., None])[..., 0])


class Places:
    """The `layouts` (n, y, x, dimensions) of a reference's pictures, and the number of the item that each shows.

    Distances are whitened by how pictures of the reference differ from their nearest others, once at each scale. Those
    `whiteners` (2, dimensions, dimensions) are learned unless they are given.
    """

    def __init__(self, layouts: np.ndarray, items: np.ndarray, whiteners: np.ndarray | None = None) -> None:
        self.layouts, self.items, scales = layouts, items, _scales(layouts)
        self.whiteners = np.stack([_whitener(parts, items) for parts in scales[:2]]) if whiteners is None else whiteners
        # Whole pictures are too few to learn a whitener of their own.
        self._scales = [_Scale.of(parts, self.whiteners[min(number, 1)]) for number, parts in enumerate(scales)]

    @property
    def shape(self) -> tuple[int, int]:
        return self.layouts.shape[1], self.layouts.shape[2]

    def fixedness(self) -> float:
        """The share of the parts' variance that their place explains: near 1 in a fixture, near 0 in a texture."""
        coarse = _scales(self.layouts)[1].astype(np.float64)
        in_place = coarse.var(axis=0).sum(axis=-1).mean() * len(coarse) / max(1, len(coarse) - 1)
        return max(0.0, float(1 - in_place / (coarse.var(axis=(0, 1, 2)).sum() + 1e-9)))

    def layout_in_place(self, cells: np.ndarray) -> np.ndarray:
        """A picture's layout, moved a little if that clearly puts it in its place. A fixture has some play."""
        layouts, scale = _shifted_layouts(cells, self.shape, _PLAY, _PLAY), self._scales[0]
        costs = np.square((layouts - scale.mean) @ scale.whitener).sum(axis=(2, 3, 4))
        costs[0, 0] *= _CLEARLY
        return layout_of(cells, self.shape, [_PLAY[n] for n in np.unravel_index(costs.argmin(), costs.shape)])

    def distances(self, layout: np.ndarray, without: int = -1) -> list[np.ndarray]:
        """Maps (y, x) at the fine and the coarse scale, and of the whole picture. The item `without` is held out."""
        return [
            np.linalg.norm(scale.residuals(parts, self.items == without), axis=-1)
            for scale, parts in zip(self._scales, _scales(layout), strict=True)
        ]


def _whitener(parts: np.ndarray, items: np.ndarray) -> np.ndarray:
    plain = _Scale.of(parts, np.eye(parts.shape[-1], dtype=np.float32))
    sample = range(0, len(parts), -(-len(parts) // _WHITENING_SAMPLE))
    residuals = np.stack([plain.residuals(parts[n : n + 1], items == items[n]) for n in sample]).reshape(
        -1, parts.shape[-1]
    )
    variances, axes = np.linalg.eigh(residuals.T.astype(np.float64) @ residuals / len(residuals))
    return np.asarray(axes / np.sqrt(variances + _RIDGE * variances.mean() + _LEAST_VARIANCE), np.float32)
