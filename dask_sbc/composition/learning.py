"""Learning a model from a sample of the reference, by matching each piece of it against the others."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.blas import one_blas_thread
from dask_sbc.composition.features.descriptor import Descriptor, Round
from dask_sbc.composition.index import NOT_FOUND, KeyModel, fit_key_model, neighbourhoods
from dask_sbc.composition.model import Encoder, Model, NullModel, fit_null_model, fit_width_weights, match_bits
from dask_sbc.composition.search import ANY, Exclusion, forbidden_shifts, nearest_entries
from dask_sbc.composition.shard import Segment, build_shard, worth_indexing

_PIECE_STEPS = 6
_MAX_PIECES = 32
_OUTGROWN = 4
_LEARNING_CELLS = 300_000
_SAMPLE_CELLS = 12_000
_MATCH_STEPS = 6.0  # how many descriptor steps a usual mismatch spans, if the range allows
_RANGE_STEPS = 110  # of the 128 on either side; the rest is room for what the sample lacks
_MAX_GAIN = 4000.0  # steps for a feature's whole range, so that a flat reference does not magnify noise
_RIDGE, _PRINCIPAL_SHARE = 0.1, 0.25
_TYPICAL_QUANTILE = 0.3
_ALONE_REACH = (ANY, 8, 8)
_LOOK_UP = Round((1, 1, 1), 1.0, leaves=4, candidates=1)


class _Matches(NamedTuple):
    """Pairs of rows in the pieces' cells laid end to end: a cell, and its best match elsewhere."""

    keys: KeyModel
    cells: np.ndarray
    query: np.ndarray
    match: np.ndarray


def sample_windows(grids: Sequence[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """(item, start, stop) of a bounded number of pieces, spread evenly over items of these (t, y, x) cells."""
    pieces = [
        (item, start, min(start + _PIECE_STEPS, steps))
        for item, (steps, _, _) in enumerate(grids)
        for start in range(0, max(1, steps - _PIECE_STEPS + 1), 2 * _PIECE_STEPS)
    ]
    cells = max(min(steps, _PIECE_STEPS) * height * width for steps, height, width in grids)
    count = min(len(pieces), _MAX_PIECES, max(2, _LEARNING_CELLS // cells))
    return [pieces[(2 * i + 1) * len(pieces) // (2 * count)] for i in range(count)]


def is_outgrown(grid_of: Callable[[int], tuple[int, int, int]], items: int, learned_items: int) -> bool:
    """Whether a model of all the items would have a far larger sample than that of the first ones."""
    grids = [grid_of(number) for number in range(min(items, _MAX_PIECES))]  # these fill the sample
    return len(sample_windows(grids)) >= _OUTGROWN * len(sample_windows(grids[:learned_items] or grids))


def learn_model(pieces: Sequence[np.ndarray], descriptor: Descriptor) -> Model:
    """Learn from features (t, y, x, dimensions) of pieces that are far apart in the reference."""
    with one_blas_thread():  # sums must not depend on the number of threads
        rng = np.random.default_rng(0)
        features = np.concatenate([piece.reshape(-1, piece.shape[-1]) for piece in pieces])
        basis = _basis(features, descriptor.dimensions)
        encoder = _encoder(features, basis, _MAX_GAIN)
        matches = _match(pieces, encoder, descriptor.taps, rng)
        if descriptor.whitening and len(matches.query) > descriptor.dimensions:
            residuals = (features[matches.query] - features[matches.match]).astype(np.float64) @ basis
            variances, axes = np.linalg.eigh(residuals.T @ residuals / len(residuals))
            variances = variances + _RIDGE * variances.mean() + (_MATCH_STEPS / _MAX_GAIN) ** 2
            whitener = (axes * (variances / variances.mean()) ** -descriptor.whitening) @ axes.T
            encoder = _encoder(features, basis @ whitener, _MATCH_STEPS / np.sqrt(variances.mean()))
            matches = _match(pieces, encoder, descriptor.taps, rng)
        rows = np.concatenate([matches.query, rng.integers(len(features), size=min(len(features), _SAMPLE_CELLS))])
        null = fit_null_model(matches.cells[rng.permutation(rows)[: _SAMPLE_CELLS // 2]])
        return Model(encoder, null, matches.keys, *_match_model(matches, null))


def _basis(features: np.ndarray, dimensions: int) -> np.ndarray:
    """The axes (features, dimensions) that are kept: all, or else the principal ones and sums of all the others.

    What is new lies mostly off the principal axes. Sums of the other axes keep distances along those, on average.
    """
    if features.shape[1] == dimensions:
        return np.eye(dimensions)
    sample = features[:: 1 + len(features) // (8 * _SAMPLE_CELLS)].astype(np.float64)
    sample -= sample.mean(axis=0)
    axes, principal = np.linalg.eigh(sample.T @ sample)[1][:, ::-1], int(_PRINCIPAL_SHARE * dimensions)
    sums = [axes[:, first :: dimensions - principal].sum(axis=1) for first in range(principal, dimensions)]
    return np.column_stack([axes[:, :principal], *sums])


def _encoder(features: np.ndarray, whitener: np.ndarray, wanted_gain: float) -> Encoder:
    sample = features[:: 1 + len(features) // (8 * _SAMPLE_CELLS)].astype(np.float64)
    mean = sample.mean(axis=0)
    extent = np.quantile(np.abs((sample - mean) @ whitener).max(axis=1), 0.999)
    matrix = whitener * min(wanted_gain, _RANGE_STEPS / max(extent, 1e-9))
    return Encoder(matrix.astype(np.float32), (128.5 - mean @ matrix).astype(np.float32))


def _sample_places(cells: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Half from what changes and half from anywhere, so that a still background does not crowd out the rest."""
    changing = rng.permutation(np.argwhere(worth_indexing(cells)))[: count // 2]
    return np.concatenate([changing, rng.integers(0, cells.shape[:3], (len(changing), 3))]).astype(np.int32)


def _match(pieces: Sequence[np.ndarray], encoder: Encoder, taps: np.ndarray, rng: np.random.Generator) -> _Matches:
    volumes = [encoder.encode(piece) for piece in pieces]
    places = [_sample_places(cells, _SAMPLE_CELLS // len(pieces), rng) for cells in volumes]
    keys = fit_key_model(
        np.concatenate([neighbourhoods(c, p, taps) for c, p in zip(volumes, places, strict=True)]), taps
    )
    shard = build_shard([Segment(number, False, 0, cells) for number, cells in enumerate(volumes)], None, keys)
    reach = (ANY, ANY, ANY) if len(pieces) > 1 else _ALONE_REACH
    queries, entries = [], []
    for number, (cells, at) in enumerate(zip(volumes, places, strict=True)):
        forbidden = forbidden_shifts(shard.segments, np.zeros(3, np.int64), Exclusion(number, reach))
        found = nearest_entries([shard], keys.keys(cells, at), at, forbidden, _LOOK_UP)
        matched = found.distances[:, 0] != NOT_FOUND
        queries.append(np.insert(at[matched], 0, number, axis=1))
        entries.append(found.entries[matched, 0])
    return _Matches(keys, shard.cells, shard.rows_of(np.concatenate(queries)), shard.rows_of(np.concatenate(entries)))


def _match_model(matches: _Matches, null: NullModel) -> tuple[np.ndarray, np.ndarray]:
    query, match = matches.cells[matches.query], matches.cells[matches.match]
    shells = np.linalg.norm(query.astype(np.float64) - match, axis=1).astype(np.intp)
    query_components, match_components = null.evaluate(query)[1], null.evaluate(match)[1]
    weights = fit_width_weights(shells, match_components, len(null.weights), query.shape[1])
    bits = match_bits(weights, query.shape[1])[match_components, shells]
    of_component = [bits[query_components == k] for k in range(len(null.weights))]
    return weights, np.array([np.quantile(b, _TYPICAL_QUANTILE) if len(b) else 0 for b in of_component], np.float32)
