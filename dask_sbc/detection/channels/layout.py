"""Parts of a picture that are missing or misplaced: far from all that the reference shows at that very place."""

import copy
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from dask_sbc.composition.model import Encoder
from dask_sbc.detection.base import Arrays, Channel, ChannelState, Picture
from dask_sbc.detection.channels.composition import SAME_THING_BITS
from dask_sbc.detection.tails import PICTURE_PRIOR, ExponentialTail
from dask_sbc.imaging.resampling import area_weights

_PARTS_ACROSS = 16
"""A layout has about this many parts squared. The coarse scale joins two each way."""
_RIDGE, _LEAST_VARIANCE = 0.05, 0.05
_WHITENING_SAMPLE = 128
_JITTER = 0.1
"""The deviation, in parts, of a Gaussian prior on how far each part may have shifted."""
_SHIFTS, _REQUIRED_COST_RATIO = np.array([0, -0.25, 0.25, -0.5, 0.5]), 0.6
"""The shifts of a whole picture that are tried first, in parts. One must cut the distance to this share."""
_MOST_GAIN = 1.25
"""A change in a whole picture's brightness by up to this factor is taken for lighting, and corrected."""
_COARSE_MARGIN, _LOOSE_MARGIN = 2.0, 4.0
"""The coarse tail's level is raised by the first many scales, and for loose parts by up to the second many more."""
_WHOLE_FACTOR = 4.0
"""The whole picture follows the exposure, so only a distance of this many times the usual counts."""


class Layout(Channel[Picture]):
    """The distance from each part of a picture to the nearest one at the same place, at three scales.

    A *layout* is the mean descriptors of a picture's parts. The state holds `layouts` (n, y, x, dimensions), and the
    `whiteners` of the fine and the coarse scale, fitted to the residuals between good pictures' nearest parts.
    """

    name = "place"
    priors = (PICTURE_PRIOR,) * 3
    min_gain = SAME_THING_BITS

    def __init__(self, state: ChannelState) -> None:
        super().__init__(state)
        fine, coarse = state.parameters["whiteners"]  # whole pictures are too few to learn one of their own
        self._scales = list(map(_Scale.of, _scales(state.rows["layouts"]), (fine, coarse, coarse)))
        self._means = state.rows["layouts"].mean(axis=(1, 2))
        self._held_out = np.zeros(len(self._means), np.bool_)

    @classmethod
    def learn(cls, clip: Picture) -> Arrays:
        assert clip.usual_grid is not None
        scale = min(1, _PARTS_ACROSS / np.sqrt(np.prod(clip.usual_grid)))
        return {"layouts": layout_of(clip.cells, [2 * max(1, round(side * scale / 2)) for side in clip.usual_grid])[:1]}

    @classmethod
    def fit_parameters(cls, rows: Arrays) -> Arrays:
        return {"whiteners": np.stack([_whitener(parts, rows["fold"]) for parts in _scales(rows["layouts"])[:2]])}

    def without(self, folds: tuple[int, ...]) -> Self:
        # Each picture is a fold, so whitening the rest anew for each would take the square of their number.
        model = copy.copy(self)
        model._held_out = np.isin(self.state.rows["fold"], folds)
        return model

    def weigh(self, tails: list[ExponentialTail]) -> tuple[float, list[ExponentialTail]]:
        """The weight is the share of variance that a part's place explains: near 1 in a fixture, and 0 in a texture."""
        parts = _scales(self.state.rows["layouts"])[1].astype(np.float64)
        in_place = parts.var(axis=0).sum(axis=-1).mean() * len(parts) / max(1, len(parts) - 1)
        weight = max(0.0, float(1 - in_place / (parts.var(axis=(0, 1, 2)).sum() + 1e-9)))
        return weight, with_margins(tails, weight)

    def score(self, clip: Picture) -> list[np.ndarray]:
        return self.distances(self.aligned_layout(clip.cells))

    def aligned_layout(self, cells: np.ndarray) -> np.ndarray:
        """`layout_of` a picture, shifted a little if that clearly fits better. A fixture has some play."""
        fine, shift = self._scales[0], np.zeros(2)
        for tried in _SHIFTS, _SHIFTS / 2, _SHIFTS / 8:
            layouts = _shifted_layouts(cells, fine.mean.shape[:2], *(shift[:, None] + tried))
            costs = np.square((layouts - fine.mean) @ fine.whitener).sum(axis=(2, 3, 4))
            costs[0, 0] *= 1 if shift.any() else _REQUIRED_COST_RATIO
            shift += tried[[*np.unravel_index(costs.argmin(), costs.shape)]]
            if not shift.any():
                break
        layout = layout_of(cells, fine.mean.shape[:2], shift.tolist())
        for axis in np.flatnonzero(np.abs(shift) > _JITTER):  # what has left the picture cannot be judged
            edge = -int(shift[axis] > 0)
            np.moveaxis(layout[0], axis, 0)[edge] = fine.mean.take(edge, axis)
        return layout

    def gain(self, cells: np.ndarray, encoder: Encoder) -> float:
        """The factor that brings a picture's brightness into the range of most of the reference's pictures."""
        levels = encoder.decode(self._means, 0)
        level = max(float(encoder.decode(cells.mean(axis=(0, 1)), 0)), 1e-6)
        return float(np.clip(np.clip(level, *np.quantile(levels, [0.1, 0.9])) / level, 1 / _MOST_GAIN, _MOST_GAIN))

    def distances(self, layout: np.ndarray) -> list[np.ndarray]:
        """Maps (y, x) at the fine and the coarse scale, and of the whole picture."""
        return [
            np.linalg.norm(scale.residuals(parts, self._held_out), axis=-1)
            for scale, parts in zip(self._scales, _scales(layout), strict=True)
        ]


def with_margins(tails: Sequence[ExponentialTail], weight: float) -> list[ExponentialTail]:
    """The fitted tails of the three scales, with the last two moved out so that only a clear excess counts."""
    fine, coarse, whole = tails
    margin = _COARSE_MARGIN + _LOOSE_MARGIN * (1 - weight)
    return [
        fine,
        coarse._replace(level=coarse.level + margin * coarse.scale),
        whole._replace(level=_WHOLE_FACTOR * whole.level, scale=_WHOLE_FACTOR * whole.scale),
    ]


def layout_of(cells: np.ndarray, shape: Sequence[int], shift: Sequence[float] = (0, 0)) -> np.ndarray:
    """The mean descriptor of each part of a picture's cells (y, x, dimensions), and how a small shift changes it.

    The result is (3, y, x, dimensions): the means, and their changes for _JITTER along x and along y.
    """
    around = _shifted_layouts(cells, shape, *(np.add(along, _SHIFTS[:3]) for along in shift))
    changes = np.stack([around[0, 2] - around[0, 1], around[2, 0] - around[1, 0]])
    return np.concatenate([around[:1, 0], changes * np.float32(_JITTER / 2 / _SHIFTS[2])])


def _shifted_layouts(cells: np.ndarray, shape: Sequence[int], *shifts: Iterable[float]) -> np.ndarray:
    """The means (shifts y, shifts x, y, x, dimensions) under `shifts` along y and x, in parts. Edges repeat."""
    down, across = (
        np.concatenate([area_weights(length, parts, shift) for shift in along], dtype=np.float32)
        for length, parts, along in zip(cells.shape[:2], shape, shifts, strict=True)
    )
    rows = (down @ cells.reshape(len(cells), -1).astype(np.float32)).reshape(len(down), *cells.shape[1:])
    layouts = (across @ rows).reshape(len(down) // shape[0], shape[0], -1, shape[1], cells.shape[-1])
    return np.asarray(layouts.swapaxes(1, 2))


def _scales(layouts: np.ndarray) -> list[np.ndarray]:
    """Layouts (n, y, x, dimensions) as they are, with 2 x 2 parts joined, and with all joined."""
    count, rows, columns, dimensions = layouts.shape
    coarse = layouts.reshape(count, rows // 2, 2, columns // 2, 2, dimensions).mean(axis=(2, 4))
    return [layouts, coarse, coarse.mean(axis=(1, 2), keepdims=True)]


class _Scale(NamedTuple):
    """Each place's `mean`, and the reference's whitened residuals (y, x, n, dimensions) with their `squares`."""

    mean: np.ndarray
    whitener: np.ndarray
    known: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, parts: np.ndarray, whitener: np.ndarray) -> "_Scale":
        mean = parts.mean(axis=0)
        known = np.ascontiguousarray(((parts - mean) @ whitener).transpose(1, 2, 0, 3))
        return cls(mean, whitener, known, np.square(known).sum(axis=-1))

    def residuals(self, layout: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        """The residuals (y, x, dimensions) of a layout from the nearest known parts, less what jitter explains.

        The pictures in the mask `held_out` are not searched.
        """
        whitened, changes = (layout[0] - self.mean) @ self.whitener, np.moveaxis(layout[1:] @ self.whitener, 0, -1)
        # The best shift takes the squares along these axes off a squared distance, with its own cost counted in.
        sizes, turn = np.linalg.eigh(changes.swapaxes(2, 3) @ changes)
        axes = changes @ turn / np.sqrt(1 + sizes.clip(0))[:, :, None]
        products, own = self.known @ np.concatenate([whitened[..., None], axes], axis=3), whitened[:, :, None] @ axes
        costs = self.squares - 2 * products[..., 0]
        for axis in range(axes.shape[3]):
            costs -= np.square(products[..., 1 + axis] - own[..., axis])
        costs[..., held_out] = np.inf
        plain = whitened - np.take_along_axis(self.known, costs.argmin(axis=2)[..., None, None], 2)[:, :, 0]
        shares = 1 / (1 + 1 / np.sqrt(1 + sizes.clip(0)))
        return np.asarray(plain - (axes @ (shares * (plain[:, :, None] @ axes)[:, :, 0])[..., None])[..., 0])


def _whitener(parts: np.ndarray, items: np.ndarray) -> np.ndarray:
    plain = _Scale.of(parts, np.eye(parts.shape[-1], dtype=np.float32))
    sample = range(0, len(parts), -(-len(parts) // _WHITENING_SAMPLE))
    residuals = np.stack([plain.residuals(parts[n : n + 1], items == items[n]) for n in sample])
    residuals = residuals.reshape(-1, parts.shape[-1])
    variances, axes = np.linalg.eigh(residuals.T.astype(np.float64) @ residuals / len(residuals))
    return np.asarray(axes / np.sqrt(variances + _RIDGE * variances.mean() + _LEAST_VARIANCE), np.float32)
