"""The channels of pictures beside their composition: the pretrained one, and place. Using them, and fitting them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.batching import batched_by_weight
from dask_sbc.blas import one_blas_thread
from dask_sbc.composition.features.network import Network
from dask_sbc.composition.model import Encoder
from dask_sbc.detection.balance import Balance, OtherMaps
from dask_sbc.detection.calibration import HeldOut
from dask_sbc.detection.places import MOST_LAYOUTS, Places, layout_of, layout_shape
from dask_sbc.engine.composer import Composer, Described, Window
from dask_sbc.engine.grid import Chunk
from dask_sbc.engine.ignoring import cells_left_out
from dask_sbc.engine.teaching import Mapper
from dask_sbc.store.contents import Contents
from dask_sbc.store.layout import Placed

_TASK_CELLS = 500_000


class Pretrained(NamedTuple):
    """A network, and what composes its features."""

    network: Network
    composer: Composer

    def irregularity(self, chunk: Chunk) -> np.ndarray:
        seen = chunk.pretrained(lambda: self.network)
        return self.composer.compose(Window(self.composer.describe(seen).cells, 0, seen.selection.size)).irregularity


class PictureChannels(NamedTuple):
    places: Places
    balance: Balance
    pretrained: Pretrained | None

    def describe(self, chunk: Chunk, encoder: Encoder) -> Described:
        cells = chunk.cells(encoder)
        fine, coarse, whole = self.places.distances(self.places.layout_in_place(cells[0]))
        pretrained = np.zeros((1, 1)) if self.pretrained is None else self.pretrained.irregularity(chunk)[0]
        ignored = cells_left_out(chunk.settings, chunk.selection.size)
        return Described(cells, OtherMaps(pretrained, fine, coarse, whole, ignored))

    def combine(self, irregularity: np.ndarray, verdict: OtherMaps) -> tuple[np.ndarray, np.ndarray]:
        return self.balance.combine(irregularity, verdict)


def fit_picture_channels(
    contents: Contents,
    held_out: Sequence[HeldOut],
    pretrained: Sequence[HeldOut],
    cells_of: Callable[[Placed], np.ndarray],
    mapper: Mapper,
    balance: Balance | None = None,
    places: Places | None = None,
) -> tuple[Places, Balance, list[HeldOut]]:
    """Hold the pictures out of the places that were held out of both compositions.

    Return the places and the balance, which are fitted unless given, and those pictures with their combined scores.
    """
    looks, has_network = {window.item: window.peak for window in pretrained}, contents.settings.network is not None
    held_out = [window for window in held_out if window.item in looks or not has_network]
    shape, sample = _places_to_learn(contents) if places is None else (places.shape, [])
    numbers = sorted({*(number for number, _ in sample), *(window.item for window in held_out)})
    placed = {number: list(contents.placed([number])) for number in numbers}
    kept, plain = [placed[number][pose] for number, pose in sample], {number: placed[number][0] for number in numbers}
    wanted = sorted({*kept, *(plain[window.item] for window in held_out)})
    batches = list(batched_by_weight(wanted, lambda one: one.segment.cells, _TASK_CELLS))
    layouts: dict[Placed, np.ndarray] = {}
    for batch, found in mapper("Learning the places", _layouts, batches, cells_of, shape):
        layouts.update(zip(batch, found, strict=True))

    with one_blas_thread():
        places = places or Places(np.stack([layouts[one][0] for one in kept]), np.array([n for n, _ in sample]))
        distances = [map(np.max, places.distances(layouts[plain[w.item]], without=w.item)) for w in held_out]
    peaks = np.array([(w.peak, looks.get(w.item, 0), *d) for w, d in zip(held_out, distances, strict=True)])
    balance = balance or Balance.fit(peaks.reshape(-1, 5), places.fixedness(), has_network)
    return places, balance, [w._replace(peak=balance.score(row)) for w, row in zip(held_out, peaks, strict=True)]


def _places_to_learn(contents: Contents) -> tuple[tuple[int, int], list[tuple[int, int]]]:
    """The shape of a layout, and the (item, pose) of each picture whose layout is kept."""
    grids, poses = np.repeat(list(contents.grids), list(contents.grids.values()), axis=0), len(contents.settings.poses)
    drawn = np.random.default_rng(0).permutation(len(grids) * poses)[:MOST_LAYOUTS]
    shape = layout_shape(np.quantile(grids[:, 1:], 0.5, axis=0, method="higher").tolist())
    return shape, [divmod(segment, poses) for segment in sorted(drawn.tolist())]


@one_blas_thread()
def _layouts(
    batch: Sequence[Placed], cells_of: Callable[[Placed], np.ndarray], shape: tuple[int, int]
) -> list[np.ndarray]:
    return [layout_of(cells_of(one)[0], shape) for one in batch]
