"""The tasks of `rank` and `cluster`: shortlist reference items for a chunk of a query, and compose it with each."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.features.descriptor import informative_cells
from dask_sbc.composition.features.image import ImageDescriptor
from dask_sbc.composition.reference_index import ReferenceIndex
from dask_sbc.composition.shard import Segment
from dask_sbc.engine.grid import Chunk
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.archive.catalogue import Pose, Sketch, catalogue_of
from dask_sbc.flows.reference.worker_cache import cached, index_of
from dask_sbc.retrieval import stills
from dask_sbc.retrieval.pieces import GLANCE, THOROUGH, Subject, borrow, locate, saving
from dask_sbc.retrieval.shortlist import sample_keys
from dask_sbc.retrieval.similarity import Saving, ges_bounds, index_of_segments, windows_to_compose
from dask_sbc.store.state import State


class Comparison(NamedTuple):
    """The bits saved by composing a query from a reference item (`forward`), and the item from the query.

    `box` (axis, (start, stop)) holds the cells of the pose that match.
    """

    pose: Pose
    forward: Saving
    backward: Saving
    box: np.ndarray


class Findings(NamedTuple):
    """The comparisons of the chunk of a query that begins at time step `start`, and has so many informative `cells`."""

    start: int
    cells: int
    is_still: bool
    comparisons: list[Comparison]


class Query(NamedTuple):
    """A chunk of a query. Its `subject` is one frame if the reference is video and nothing in the chunk moves."""

    segment: Segment
    subject: Subject
    sketch: Sketch

    @classmethod
    def of(cls, segment: Segment, state: State) -> "Query":
        index, cells = index_of(state), segment.cells
        descriptor, encoder = index.descriptor, index.model.encoder
        informative = informative_cells(descriptor, cells, encoder)
        if descriptor.temporal and informative.all() and not descriptor.changing(cells, encoder).all():
            frame = segment._replace(cells=cells[len(cells) // 2, None])
            return cls(segment, _still(frame, state), Sketch(stills.thumbnails(frame.cells, encoder)[0], True))
        sketch = Sketch(sample_keys(cells, informative, index.model.keys), False)
        return cls(segment, _subject([segment], [informative], index.descriptor.overlap, state), sketch)

    def findings(self, comparisons: list[Comparison]) -> Findings:
        return Findings(self.segment.start, self.subject.cells, self.sketch.is_still, comparisons)


class Bounds(NamedTuple):
    """The bounds of GES in bits, for a chunk composed from one reference item."""

    pose: Pose
    lower: float
    upper: float


def describe(chunk: Chunk, state: State) -> Query | SbcError:
    """Compute a chunk's descriptors, or return the error if its source cannot be read."""
    if isinstance(cells := attempt(chunk.cells, index_of(state).model.encoder), SbcError):
        return cells
    return Query.of(Segment(0, False, chunk.start, cells), state)


def shortlist(query: Query | SbcError, state: State, length: int, skipped: Sequence[int]) -> list[int]:
    """The numbers of at most `length` reference items that are not `skipped`, those closest to the chunk first."""
    if isinstance(query, SbcError):
        return []
    items = catalogue_of(state).closest_items(query.sketch, length + len(skipped))
    return [item for item in items if item not in skipped][:length]


def compare(
    query: Query | SbcError, items: Sequence[int], share: slice, state: State, kept: float = 1
) -> list[Comparison]:
    """Compose the chunk from each of `items[share]` and back. An item that lends it no piece is left out.

    A quick composition chooses each item's pose, and the share of the items that is `kept` for a thorough one.
    """
    if isinstance(query, SbcError):
        return []
    model, poses = index_of(state).model, [catalogue_of(state).poses(item) for item in items[share]]
    count = math.ceil(kept * len(poses))

    @cache
    def glance(pose: Pose) -> float:
        return saving(query.subject, _lender(pose, query.sketch, state), model, GLANCE).bits

    chosen = [max(its, key=glance) if len(its) > 1 else its[0] for its in poses]
    if count < len(chosen):
        chosen = sorted(chosen, key=glance, reverse=True)[:count]
    return [found for pose in chosen if (found := _compare(query, pose, state))]


def _compare(query: Query, pose: Pose, state: State) -> Comparison | None:
    model, own, lender = index_of(state).model, query.subject, _lender(pose, query.sketch, state)
    loan = borrow(own, lender, model)
    if not len(loan.bits):
        return None
    steps, *frame = query.segment.cells.shape[:3]
    box = locate(loan, (steps, *frame))
    # Only as much of the item as the query is long has to be composed in return, or a long item could never match.
    segments = lender.shard.segments
    first, end = segments["start"][0], segments["start"][-1] + segments["depth"][-1]
    start = max(first, min((box[0].sum() - steps) // 2, end - steps))
    backward = saving(lender, own, model, THOROUGH, (start, start + steps))
    return Comparison(pose, Saving(float(loan.bits.sum()), own.cells), backward, box) if backward.cells else None


def over_chunks(findings: Sequence[Findings]) -> list[Comparison]:
    """Each item's comparison with a whole query. A chunk that did not shortlist it saves no bits.

    The pose, the box and the backward saving are those of the chunk that it composes best. Chunks in which nothing
    moves count only if there are no others.
    """
    counted = [one for one in findings if not one.is_still] or findings
    cells, by_item = sum(one.cells for one in counted), defaultdict(list)
    for chunk in sorted(counted, key=lambda one: one.start):
        for comparison in chunk.comparisons:
            by_item[comparison.pose.item].append(comparison)
    whole = []
    for comparisons in by_item.values():
        forward = Saving(math.fsum(one.forward.bits for one in comparisons), cells)
        whole.append(max(comparisons, key=lambda one: one.forward.bits)._replace(forward=forward))
    return whole


def bound(query: Query | SbcError, poses: Sequence[Pose], state: State) -> list[Bounds]:
    """The bounds of GES for the whole chunk, background included, composed from each pose in turn."""
    if isinstance(query, SbcError):
        return []
    windows = windows_to_compose(query.segment, catalogue_of(state).settings.block, index_of(state).model.null)
    return [Bounds(pose, *ges_bounds(_index_of_pose(pose, query.sketch, state), windows)) for pose in poses]


def _subject(segments: Sequence[Segment], informative: Sequence[np.ndarray], overlap: int, state: State) -> Subject:
    return Subject.of(segments, informative, index_of(state).model, catalogue_of(state).settings.block, overlap)


def _still(frame: Segment, state: State) -> Subject:
    """One time step of video as a picture: all of it counts, and its motion does not."""
    model, block = index_of(state).model, catalogue_of(state).settings.block
    cells, resting = stills.at_rest(frame.cells, model.encoder), stills.null_at_rest(model.null, model.encoder)
    everything = [np.ones(cells.shape[:3], np.bool_)]
    return Subject.of(
        [frame._replace(cells=cells)], everything, replace(model, null=resting), block, ImageDescriptor.overlap
    )


def _lender(pose: Pose, sketch: Sketch, state: State) -> Subject:
    catalogue, index = catalogue_of(state), index_of(state)
    if sketch.is_still:
        return _still(catalogue.closest_frame(pose, sketch), state)
    numbers = catalogue.closest_segments(pose, sketch)

    def load() -> Subject:
        segments, descriptor = catalogue.read(numbers), index.descriptor
        # Even if nothing moves: a frozen clip that was judged by its background would outscore every true match.
        counted = [descriptor.changing(one.cells, index.model.encoder) | (not descriptor.temporal) for one in segments]
        return _subject(segments, counted, descriptor.overlap, state)

    return cached((state, "subject", numbers), load)


def _index_of_pose(pose: Pose, sketch: Sketch, state: State) -> ReferenceIndex:
    catalogue = catalogue_of(state)
    numbers, last = catalogue.closest_segments(pose, sketch), catalogue.placed[catalogue.by_pose[pose][-1]].segment

    def load() -> ReferenceIndex:
        shapes = [(last.stop, *last.shape[1:])] * len(catalogue.poses(pose.item))
        return index_of_segments(catalogue.read(numbers), index_of(state), np.array(shapes))

    return cached((state, "index", numbers), load, lambda index: index.shard(0).nbytes)
