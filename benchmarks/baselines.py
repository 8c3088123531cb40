"""Simpler detectors, to put beside ours."""

from collections.abc import Callable, Sequence
from itertools import starmap
from pathlib import Path

import av
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from scipy import ndimage

from dask_sbc.composition.features.descriptor import SearchRound
from dask_sbc.composition.search import Exclusion, forbidden_shifts, nearest_entries
from dask_sbc.detection.calibration import own_neighbourhood
from dask_sbc.engine.grid import CellGrid
from dask_sbc.engine.loading import index_of, network_of
from dask_sbc.engine.sources import probe
from dask_sbc.flows.worker_cache import WorkerStore
from dask_sbc.imaging.resampling import resize
from dask_sbc.media.source import Source
from dask_sbc.store.reference import Reference, fitted_of

_EVERY_CELL = SearchRound((1, 1, 1), 1.0, leaves=8, candidates=1)


def nearest_neighbours(path: Path, reference: Reference, from_itself: bool = False) -> np.ndarray:
    """Each cell's distance to the nearest key in the reference, (t, y, x), pooled as our irregularity is.

    It has our descriptors, their context and our index, and no regions or densities.
    """
    state, contents, _ = fitted_of(reference)
    store, settings = WorkerStore(state.folder), contents.settings
    index = index_of(store, state.key)
    probed = probe(Source(path.name, "video" if settings.temporal else "image", str(path), ""))
    grid = CellGrid(probed, settings)
    cells = grid.chunk(0, grid.shape[0]).cells(index.model.encoder)
    shards = [index.shard(number) for number in range(index.shard_count)]
    places = np.ascontiguousarray(np.argwhere(np.ones(grid.shape, bool)), np.int32)
    exclusion = Exclusion(0, own_neighbourhood(grid.shape, settings.step_seconds)) if from_itself else None
    forbidden = forbidden_shifts(np.concatenate([shard.segments for shard in shards]), np.zeros(3, int), exclusion)
    found = nearest_entries(shards, index.model.keys.keys(cells, places), places, forbidden, _EVERY_CELL)
    return index.descriptor.pool(np.sqrt(found.distances[:, 0]).astype(np.float32).reshape(grid.shape))


def network_neighbours(good: Sequence[Path], queries: Sequence[Path], reference: Reference) -> list[float]:
    """The mean cosine distance of each query's worst 1% of patches to all good ones, by the reference's network."""
    state, contents, _ = fitted_of(reference)
    record = contents.settings.network
    network = network_of(WorkerStore(state.folder), record)

    def patches(path: Path) -> np.ndarray:
        features = network.run(resize(np.asarray(Image.open(path).convert("RGB")), record.size))
        return features.reshape(-1, features.shape[-1])

    known = [patches(path) for path in good]
    distances = (
        np.sort(1 - np.max([(own @ one.T).max(axis=1) for one in known], axis=0)) for own in map(patches, queries)
    )
    return [one[-max(1, round(len(one) / 100)) :].mean() for one in distances]


def _plain_patches(path: Path) -> np.ndarray:
    """(t, places, 64), of at most two frames a second."""
    with av.open(path) as container:
        every = max(1, round(container.streams.video[0].average_rate / 2))
        frames = [
            one.to_ndarray(format="gray", width=64, height=32, interpolation="AREA")
            for one in container.decode(video=0)
        ]
    logs = np.log(np.float32(frames) + 8)
    logs -= np.median(logs, axis=(1, 2), keepdims=True)
    logs -= 0.7 * ndimage.gaussian_filter(logs, (0, 4, 4))
    patches = sliding_window_view(logs, (8, 8), axis=(1, 2))[:, ::4, ::4].reshape(len(logs), -1, 64)
    return patches[np.arange(len(logs)) // every * every]


def plain_exemplars(reference: Sequence[Path]) -> Callable[[Path], np.ndarray]:
    """Exemplars of plain patches for each place, without alignment or support. A frame scores by its three worst."""
    known: dict[int, np.ndarray] = {}

    def distance(place: int, patch: np.ndarray) -> float:
        return float(np.sqrt(np.square(known[place] - patch).mean(axis=1).min())) if place in known else np.inf

    for frame in (frame for path in reference for frame in np.unique(_plain_patches(path), axis=0)):
        for place, patch in enumerate(frame):
            if distance(place, patch) > 0.08:
                known[place] = np.vstack([known.get(place, frame[:0]), patch])

    def score(path: Path) -> np.ndarray:
        frames, inverse = np.unique(_plain_patches(path), axis=0, return_inverse=True)
        return np.array([np.mean(sorted(starmap(distance, enumerate(frame)))[-3:]) for frame in frames])[inverse]

    return score


def frame_differences(path: Path) -> np.ndarray:
    """Each frame's mean absolute change from the one before."""
    with av.open(path) as container:
        frames = np.stack([frame.to_ndarray(format="gray") for frame in container.decode(video=0)]).astype(np.int16)
    changes = np.abs(np.diff(frames, axis=0)).mean(axis=(1, 2))
    return np.append(changes[0], changes)
