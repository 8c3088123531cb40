"""The similarity of two items: the bits per informative cell that are saved by composing one from the other.

Overlapping descriptors count each observation several times, so a region's shift is charged as many times. That favours
large regions, without which similar actions, such as skipping and running, are confused. Any even sample of the cells
seeds all large regions, so an item's seeds and their keys are chosen once and serve every comparison.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.features.descriptor import SearchRound
from dask_sbc.composition.features.image import ImageDescriptor
from dask_sbc.composition.features.video import AT_REST
from dask_sbc.composition.gather import shift_bits
from dask_sbc.composition.growth import UNASSIGNED, match_context
from dask_sbc.composition.index import nothing_forbidden
from dask_sbc.composition.model import MIN_VARIANCE, Model, NullModel
from dask_sbc.composition.reference_index import ReferenceIndex, block_areas, window_edges
from dask_sbc.composition.search import IGNORED, Block, RegionSearch
from dask_sbc.composition.shape_codes import OutlineCode
from dask_sbc.composition.shard import Segment, Shard, index_segments
from dask_sbc.retrieval.shortlist import even_sample

_CELLS_PER_SEED, _MIN_SEEDS = 8, 64
_MANY_SEEDS, _CELLS_PER_SEED_IF_MANY = 768, 64
_MAX_KEYS = 200_000
_BOX_TRIM = 0.02  # the fraction of the saved bits that a match's box may leave out on each side


class SearchEffort(NamedTuple):
    """The fraction of the seeds to look up, the leaves and candidates per seed, and the rounds of local search."""

    seeds: float
    leaves: int
    candidates: int
    rounds: int


QUICK, THOROUGH = SearchEffort(0.25, 2, 1, 0), SearchEffort(1, 4, 4, 2)


class ItemPose(NamedTuple):
    """A reference item, or its mirror image.

    A comparison uses only one of the two. With both, a one-handed wave would compose a two-handed one.
    """

    item: int
    mirrored: bool


class Saving(NamedTuple):
    """The bits that a composition saves over the null model, and the number of cells that it was given."""

    bits: float
    cells: int


class Comparison(NamedTuple):
    """The savings of a query composed from a reference item (`forward`), and of the item composed from the query.

    `box` (axis, (start, stop)) is the matching part of the item, in cells.

    >>> match = Comparison(ItemPose(0, False), Saving(bits=300.0, cells=100), Saving(bits=50.0, cells=50), None)
    >>> match.similarity, match.mutual_similarity
    (2.0, 1.0)
    """

    pose: ItemPose
    forward: Saving
    backward: Saving
    box: np.ndarray

    @property
    def similarity(self) -> float:
        """The bits saved per cell, averaged over both directions, since a two-handed wave contains a one-handed one."""
        return (self.forward.bits / self.forward.cells + self.backward.bits / self.backward.cells) / 2

    @property
    def mutual_similarity(self) -> float:
        """The bits saved per cell in the weaker direction. It is high only if each item explains the other."""
        return float(min(self.forward.bits / self.forward.cells, self.backward.bits / self.backward.cells))


class _SeededBlock(NamedTuple):
    """A block, cropped to the bounding box of its informative cells, with its seeds (n, 3) and their keys.

    The box begins at time step `start`, in a window of shape `window`. Any prefix of `seeds` is spread evenly.
    """

    start: int
    window: tuple[int, int, int]
    cells: np.ndarray
    null_bits: np.ndarray
    seeds: np.ndarray
    keys: np.ndarray


class PreparedItem(NamedTuple):
    """Segments of one item, prepared as the target of a composition (`blocks`) and as its source (`shard`).

    A region that is taken from this item is charged `shift_weight` times for its shift.
    """

    blocks: list[_SeededBlock]
    shard: Shard
    shift_weight: int

    @property
    def cells(self) -> int:
        """The number of informative cells."""
        return sum(int(np.count_nonzero(block.null_bits > IGNORED)) for block in self.blocks)

    @property
    def nbytes(self) -> int:
        return self.shard.nbytes + sum(array.nbytes for block in self.blocks for array in block[2:])


def prepare(
    segments: Sequence[Segment], masks: Sequence[np.ndarray], model: Model, block: Sequence[int], shift_weight: int
) -> PreparedItem:
    """Seed and index an item's segments. `masks` (t, y, x) mark their informative cells, and `block` is a shape."""
    step = max(1, math.ceil(sum(map(np.count_nonzero, masks)) / _MAX_KEYS))
    blocks: list[_SeededBlock] = []
    components = []
    for segment, mask in zip(segments, masks, strict=True):
        null_bits, component = model.null.evaluate(segment.cells)
        blocks += _seeded_blocks(segment, np.where(mask, null_bits, IGNORED), model, block)
        components.append(component)
    shard = index_segments(segments, components, [np.argwhere(mask)[::step] for mask in masks], model.keys)
    return PreparedItem(blocks, shard, shift_weight)


def prepare_still(frame: Segment, model: Model, block: Sequence[int]) -> PreparedItem:
    """Prepare one time step of video as a picture: its motion is removed, and all its cells are informative.

    The motion is removed from the null model too. Otherwise any two stills would be alike for not moving.
    """
    encoder, null, motion = model.encoder, model.null, list(AT_REST)
    inverse = np.linalg.inv(encoder.matrix)

    def features_at_rest(cells: np.ndarray) -> np.ndarray:
        features: np.ndarray = (cells + 0.5 - encoder.offset) @ inverse
        features[..., motion] = list(AT_REST.values())
        return features

    projection = np.delete(inverse, motion, 1) @ np.delete(encoder.matrix, motion, 0)
    means = features_at_rest(null.means) @ encoder.matrix + encoder.offset - 0.5
    null = NullModel(null.weights, means, null.variances @ np.square(projection) + MIN_VARIANCE)
    frame = frame._replace(cells=encoder.encode(features_at_rest(frame.cells)))
    mask = np.ones(frame.cells.shape[:3], np.bool_)
    return prepare([frame], [mask], replace(model, null=null), block, ImageDescriptor.overlap)


def _seeded_blocks(
    segment: Segment, null_bits: np.ndarray, model: Model, block: Sequence[int]
) -> Iterator[_SeededBlock]:
    for first, last in pairwise(window_edges(len(null_bits), block[0])):
        window = last - first, null_bits.shape[1], null_bits.shape[2]
        for _, rows, columns in block_areas(window, block):
            positions = np.argwhere(null_bits[first:last, rows, columns] > IGNORED)
            if not (count := len(positions)):
                continue
            positions += first, rows.start, columns.start
            corner = positions.min(axis=0)
            box = tuple(map(slice, corner, positions.max(axis=0) + 1))
            limit = max(_MANY_SEEDS, count // _CELLS_PER_SEED_IF_MANY)
            seeds = positions[even_sample(count, min(max(count // _CELLS_PER_SEED, _MIN_SEEDS), limit, count))]
            yield _SeededBlock(
                segment.start + int(corner[0]),
                window,
                segment.cells[box].copy(),
                null_bits[box].copy(),
                np.ascontiguousarray(seeds - corner, np.int32),
                model.keys.keys(segment.cells, seeds),
            )


def compare(query: PreparedItem, source_item: PreparedItem, model: Model, shape: Sequence[int]) -> Comparison | None:
    """Compose a query of `shape` (t, y, x) from an item, and the reverse. Returns None if they share no region."""
    segments, positions, bits = source_item.shard.segments, [], []
    for block in query.blocks:
        search = _compose(block, source_item, model, THOROUGH)
        shifts, assignments = search.shifts, search.assignments
        cells = np.flatnonzero(assignments.owner != UNASSIGNED)
        owners = shifts[assignments.owner[cells]]
        positions.append(np.column_stack(np.unravel_index(cells, block.null_bits.shape)) + owners[:, 1:])
        positions[-1][:, 0] += segments["start"][owners[:, 0]]
        bits.append(assignments.share[cells])
    if not sum(map(len, bits)):
        return None
    saved = np.concatenate(bits, dtype=np.float64)
    box = _densest_box(np.concatenate(positions), saved, shape)
    # The reverse covers only as many time steps as the query has, or a long item could never match.
    steps, end = shape[0], segments["start"][-1] + segments["depth"][-1]
    start = max(segments["start"][0], min((box[0].sum() - steps) // 2, end - steps))
    backward = saving(source_item, query, model, THOROUGH, (start, start + steps))
    pose = ItemPose(int(segments["item"][0]), bool(segments["pose"][0]))
    return Comparison(pose, Saving(float(saved.sum()), query.cells), backward, box) if backward.cells else None


def saving(
    target: PreparedItem,
    source_item: PreparedItem,
    model: Model,
    effort: SearchEffort,
    steps: tuple[int, int] = (0, 2**31),
) -> Saving:
    """The bits saved by composing the target's time steps in [steps[0], steps[1]) from another item."""
    bits, cells = 0.0, 0
    for block in target.blocks:
        within = slice(*(max(0, step - block.start) for step in steps))
        if count := np.count_nonzero(block.null_bits[within] > IGNORED):
            shares = _compose(block, source_item, model, effort).assignments.share.reshape(block.null_bits.shape)
            bits, cells = bits + float(shares[within].sum(dtype=np.float64)), cells + int(count)
    return Saving(bits, cells)


def _compose(block: _SeededBlock, source_item: PreparedItem, model: Model, effort: SearchEffort) -> RegionSearch:
    """Grow regions from a block's seeds."""
    shard = source_item.shard
    context = match_context(block.cells, block.null_bits, model.match_bits, [shard])
    shapes = np.column_stack([shard.segments[side] for side in ("depth", "height", "width")])
    price = source_item.shift_weight * shift_bits(block.window, shapes)
    search = RegionSearch(context, price, nothing_forbidden(len(shard.segments)))
    seeds = block.seeds[: max(_MIN_SEEDS, int(effort.seeds * len(block.seeds)))]
    round_ = SearchRound((1, 1, 1), 1.0, effort.leaves, effort.candidates)
    search.grow_from_index(seeds, block.keys[: len(seeds)], [shard], round_)
    for _ in range(effort.rounds):
        search.grow_from_nearby(seeds)
    return search


def _densest_box(positions: np.ndarray, bits: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """The box (axis, (start, stop)), at most `shape` in size, that holds most of the bits at `positions` (n, 3).

    Regions can come from all over an item that repeats itself, so the best interval is chosen along each axis in turn.

    >>> positions = np.array([(3, 0, 0), (50, 2, 4), (52, 3, 5)])
    >>> _densest_box(positions, np.array([5.0, 4.0, 4.0]), (10, 8, 8)).tolist()
    [[50, 53], [2, 4], [4, 6]]
    """
    box = np.empty((3, 2), np.int64)
    for axis, length in enumerate(shape):
        along = positions[:, axis] - (offset := positions[:, axis].min())
        cumulative = np.append(0, np.cumsum(np.bincount(along, bits, length)))
        start = int((cumulative[length:] - cumulative[:-length]).argmax())
        low, high = cumulative[start], cumulative[start + length]
        ends = np.searchsorted(cumulative, [low + _BOX_TRIM * (high - low), high - _BOX_TRIM * (high - low)])
        box[axis] = offset + ends - (1, 0)
        kept = (start <= along) & (along < start + length)
        positions, bits = positions[kept], bits[kept]
    return box


class ChunkComparisons(NamedTuple):
    """Comparisons of a query's chunk from time step `start` on, its informative cells, and whether it has no motion."""

    start: int
    cells: int
    is_still: bool
    comparisons: list[Comparison]


def merge_chunks(chunks: Sequence[ChunkComparisons]) -> list[Comparison]:
    """Merge the comparisons of a query's chunks into one for each reference item. A chunk may come in several parts.

    Forward savings add up, and a chunk that did not shortlist the item saves no bits. The pose, box and backward saving
    are those of the chunk that saves most. Still chunks count only if there are no others.
    """
    chunks = [chunk for chunk in chunks if not chunk.is_still] or chunks
    cells, by_item = sum({chunk.start: chunk.cells for chunk in chunks}.values()), defaultdict(list)
    for chunk in chunks:
        for comparison in chunk.comparisons:
            by_item[comparison.pose.item].append(comparison)
    merged = []
    for comparisons in by_item.values():
        forward = Saving(math.fsum(one.forward.bits for one in comparisons), cells)
        merged.append(max(comparisons, key=lambda one: one.forward.bits)._replace(forward=forward))
    return merged


def ges_bounds(
    query: Segment, indexes: Iterable[ReferenceIndex], null: NullModel, block: Sequence[int]
) -> Iterator[tuple[float, float]]:
    """The lower and upper bound of GES in bits, for a whole segment composed from each of the indexes in turn."""
    windows = []
    for first, last in pairwise(window_edges(len(query.cells), block[0])):
        cells = query.cells[first:last]
        areas = block_areas(cells.shape[:3], block)
        windows.append([Block(cells, query.start + first, area, null=null.evaluate(cells[area])) for area in areas])
    for index in indexes:
        code = OutlineCode(index.descriptor.temporal)
        composed = (index.gather([index.search(b, code) for b in blocks], blocks[0].start, code) for blocks in windows)
        lowers, uppers = zip(*((window.lower, window.upper) for window in composed), strict=True)
        yield math.fsum(lowers), math.fsum(uppers)
