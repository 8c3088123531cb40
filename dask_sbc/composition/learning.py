"""Learning a `Model` from short samples of the reference, by matching each against the others."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.features.descriptor import Descriptor, SearchRound
from dask_sbc.composition.index import NOT_FOUND, KeyModel, fit_key_model, neighbourhoods
from dask_sbc.composition.model import Encoder, Model, NullModel, fit_null_model, fit_width_weights, match_bits
from dask_sbc.composition.search import UNLIMITED, Exclusion, forbidden_shifts, nearest_entries
from dask_sbc.composition.shard import Segment, build_shard, changed_cells
from dask_sbc.process_state import one_blas_thread

_SAMPLE_STEPS = 6
_MAX_SAMPLES = 32
_OUTGROWN = 4
_LEARNING_CELLS = 300_000
_SAMPLE_CELLS = 12_000
_MATCH_STEPS = 6.0  # how many descriptor steps a typical residual spans, if the range allows
_RANGE_STEPS = 110  # of the 128 on either side of the mean; the rest is room for values that the samples lack
_MAX_GAIN = 4000.0  # steps for a feature's whole range, so that a flat reference does not magnify noise
_RIDGE, _PRINCIPAL_SHARE = 0.1, 0.25
_TYPICAL_QUANTILE = 0.3
_SELF_EXCLUSION = (UNLIMITED, 8, 8)
_LOOK_UP = SearchRound((1, 1, 1), 1.0, leaves=4, candidates=1)
Moments = Sequence[tuple[int, int]] | np.ndarray


class _Matches(NamedTuple):
    """Sampled cells (`query`) and their best matches elsewhere (`match`), as rows of all the samples' `cells`."""

    keys: KeyModel
    cells: np.ndarray
    query: np.ndarray
    match: np.ndarray


def sample_windows(grids: Mapping[int, tuple[int, int, int]], moments: Moments = ()) -> list[tuple[int, int, int]]:
    """Choose a bounded number of (item, start, stop), spread evenly over numbered items with these shapes (t, y, x).

    Half of them are spread over the `moments` (item, step) at which something happens, if those are known. An even
    sample of a quiet camera's days would show no movement, and its model could then explain none.
    """

    def spread(choices: Moments, count: int) -> list[tuple[int, int]]:
        rows = (choices[(2 * i + 1) * len(choices) // (2 * count)] for i in range(count))
        return [(int(item), int(step)) for item, step in rows]

    starts = {item: range(0, max(1, grid[0] - _SAMPLE_STEPS + 1), 2 * _SAMPLE_STEPS) for item, grid in grids.items()}
    cells = max(min(steps, _SAMPLE_STEPS) * height * width for steps, height, width in grids.values())
    count = min(sum(map(len, starts.values())), _MAX_SAMPLES, max(2, _LEARNING_CELLS // cells))
    eventful = set(spread(moments, count // 2 if len(moments) else 0))
    chosen = eventful.union(spread([(item, at) for item in starts for at in starts[item]], count - len(eventful)))
    return [(item, start, min(start + _SAMPLE_STEPS, grids[item][0])) for item, start in sorted(chosen)]


def is_outgrown(grid_of: Callable[[int], tuple[int, int, int]], items: int, learned_items: int) -> bool:
    """Whether to learn the model again: all `items` would give far more samples than the first `learned_items`."""
    grids = [grid_of(number) for number in range(min(items, _MAX_SAMPLES))]  # these fill the sample
    now, then = (len(sample_windows(dict(enumerate(some)))) for some in (grids, grids[:learned_items] or grids))
    return now >= _OUTGROWN * then


def learn_model(samples: Sequence[np.ndarray], descriptor: Descriptor) -> Model:
    """Learn the encoder, the keys and both densities from features (t, y, x, n) of the `sample_windows`."""
    with one_blas_thread():  # sums must not depend on the number of threads
        rng = np.random.default_rng(0)
        features = np.concatenate([window.reshape(-1, window.shape[-1]) for window in samples])
        subsample = features[:: 1 + len(features) // (8 * _SAMPLE_CELLS)].astype(np.float64)
        basis = _basis(subsample, descriptor.dimensions)
        encoder = _encoder(subsample, basis, _MAX_GAIN)
        matches = _match(samples, encoder, descriptor.taps, rng)
        if descriptor.whitening and len(matches.query) > descriptor.dimensions:
            residuals = (features[matches.query] - features[matches.match]).astype(np.float64) @ basis
            variances, axes = np.linalg.eigh(residuals.T @ residuals / len(residuals))
            variances = variances + _RIDGE * variances.mean() + (_MATCH_STEPS / _MAX_GAIN) ** 2
            whitener = (axes * (variances / variances.mean()) ** -descriptor.whitening) @ axes.T
            encoder = _encoder(subsample, basis @ whitener, _MATCH_STEPS / np.sqrt(variances.mean()))
            matches = _match(samples, encoder, descriptor.taps, rng)
        rows = np.concatenate([matches.query, rng.integers(len(features), size=min(len(features), _SAMPLE_CELLS))])
        null = fit_null_model(matches.cells[rng.permutation(rows)[: _SAMPLE_CELLS // 2]])
        return Model(encoder, null, matches.keys, *_match_model(matches, null))


def _basis(features: np.ndarray, dimensions: int) -> np.ndarray:
    """The axes (features, dimensions) to project on: all, or else the principal ones and sums of all the others.

    Anomalies lie mostly off the principal axes. Sums of the other axes preserve distances along those, on average.
    """
    if features.shape[1] == dimensions:
        return np.eye(dimensions)
    centred = features - features.mean(axis=0)
    axes, principal = np.linalg.eigh(centred.T @ centred)[1][:, ::-1], int(_PRINCIPAL_SHARE * dimensions)
    sums = [axes[:, first :: dimensions - principal].sum(axis=1) for first in range(principal, dimensions)]
    return np.column_stack([axes[:, :principal], *sums])


def _encoder(features: np.ndarray, whitener: np.ndarray, wanted_gain: float) -> Encoder:
    """Centre and whiten the features, and scale them by `wanted_gain`, or by less if they would not fit in bytes."""
    mean = features.mean(axis=0)
    extent = np.quantile(np.abs((features - mean) @ whitener).max(axis=1), 0.999)
    matrix = whitener * min(wanted_gain, _RANGE_STEPS / max(extent, 1e-9))
    return Encoder(matrix.astype(np.float32), (128.5 - mean @ matrix).astype(np.float32))


def _sample_places(cells: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample cells (n, 3), half among those that change, so that a still background does not dominate."""
    changing = rng.permutation(np.argwhere(changed_cells(cells)))[: count // 2]
    return np.concatenate([changing, rng.integers(0, cells.shape[:3], (len(changing), 3))]).astype(np.int32)


def _match(samples: Sequence[np.ndarray], encoder: Encoder, taps: np.ndarray, rng: np.random.Generator) -> _Matches:
    volumes = [encoder.encode(window) for window in samples]
    places = [_sample_places(cells, _SAMPLE_CELLS // len(samples), rng) for cells in volumes]
    around = [neighbourhoods(cells, at, taps) for cells, at in zip(volumes, places, strict=True)]
    keys = fit_key_model(np.concatenate(around), taps)
    shard = build_shard([Segment(number, False, 0, cells) for number, cells in enumerate(volumes)], None, keys)
    reach = (UNLIMITED, UNLIMITED, UNLIMITED) if len(samples) > 1 else _SELF_EXCLUSION
    queries, entries = [], []
    for number, (cells, at) in enumerate(zip(volumes, places, strict=True)):
        forbidden = forbidden_shifts(shard.segments, np.zeros(3, np.int64), Exclusion(number, reach))
        found = nearest_entries([shard], keys.keys(cells, at), at, forbidden, _LOOK_UP)
        matched = found.distances[:, 0] != NOT_FOUND
        queries.append(np.insert(at[matched], 0, number, axis=1))
        entries.append(found.entries[matched, 0])
    return _Matches(keys, shard.cells, shard.rows_of(np.concatenate(queries)), shard.rows_of(np.concatenate(entries)))


def _match_model(matches: _Matches, null: NullModel) -> tuple[np.ndarray, np.ndarray]:
    """Fit `Model.width_weights` and `Model.typical_bits`."""
    query, match = matches.cells[matches.query], matches.cells[matches.match]
    shells = np.linalg.norm(query.astype(np.float64) - match, axis=1).astype(np.intp)
    query_components, match_components = null.evaluate(query)[1], null.evaluate(match)[1]
    weights = fit_width_weights(shells, match_components, len(null.weights), query.shape[1])
    bits = match_bits(weights, query.shape[1])[match_components, shells]
    of_component = [bits[query_components == k] for k in range(len(null.weights))]
    return weights, np.array([np.quantile(b, _TYPICAL_QUANTILE) if len(b) else 0 for b in of_component], np.float32)
