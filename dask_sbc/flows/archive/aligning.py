"""The task of `reuse`: propose alignments of a chunk of the query with the reference, and measure their evidence."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.reference_index import window_edges
from dask_sbc.composition.shard import Segment
from dask_sbc.engine.grid import Chunk
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.reference.worker_cache import index_of, remembered
from dask_sbc.media.framing import even_out, framings
from dask_sbc.media.pixels import resize, to_bytes
from dask_sbc.retrieval.copies import Alignment, copy_evidence, propose_alignments
from dask_sbc.retrieval.similarity import grow_windows
from dask_sbc.store.contents import Placed, State
from dask_sbc.store.records import scaled_size
from dask_sbc.store.shards import read_cells

_MAX_SIZES = 6
_PROMISING_BITS = 4.0
_HEADROOM = 4 / 3  # a picture between bars is still at the working scale once they are cut off


class AlignmentEvidence(NamedTuple):
    """The evidence in bits for an alignment at consecutive time steps of the query, from step `first` on."""

    alignment: Alignment
    first: int
    bits: np.ndarray


class _ReferenceSegments(NamedTuple):
    """The reference's segments by (item, mirrored), and its working sizes with the most common first."""

    segments: dict[tuple[int, bool], list[Placed]]
    sizes: list[tuple[int, int]]


def align(chunk: Chunk, source_size: tuple[int, int], state: State) -> list[AlignmentEvidence] | SbcError:
    """The evidence for each promising alignment of a chunk, or the error if its source cannot be read."""
    index, settings, sizes = index_of(state), chunk.settings, _reference_segments(state).sizes
    side = min(*source_size, round(settings.side * _HEADROOM))
    sharp = chunk._replace(selection=chunk.selection._replace(size=scaled_size(source_size, side)))
    frames = attempt(lambda: even_out([to_bytes(frame) for frame in sharp.frames()]))
    if isinstance(frames, SbcError):
        return frames
    own_aspect = min(sizes, key=lambda size: abs(np.log(size[1] / size[0] * source_size[0] / source_size[1])))
    tried: list[AlignmentEvidence] = []
    for box, size in framings(frames, dict.fromkeys([own_aspect, *sizes[:_MAX_SIZES]]), least=round(settings.fps)):
        pictures = [resize(frame[box.top : box.bottom, box.left : box.right], size) for frame in frames]
        # A copy may start on any frame of a cell, so the query is described from each.
        phases = [
            chunk._replace(lead=chunk.lead + phase).cells(index.model.encoder, pictures)
            for phase in range(index.descriptor.frames_per_step)
        ]
        tried += _follow_up(phases, chunk.start, state, settings.block)
    return tried


def _follow_up(
    phases: Sequence[np.ndarray], start: int, state: State, block: Sequence[int]
) -> Iterator[AlignmentEvidence]:
    """Measure the alignments that each window proposes, and extend good ones to adjacent shifts and windows.

    `phases` holds the chunk's cells as described from each frame of a time step.
    """
    index = index_of(state)
    edges = window_edges(len(phases[0]), block[0])
    waiting = []
    for phase, cells in enumerate(phases):  # one frame out of step, a fast figure matches only when moved
        still = ~index.descriptor.changing(cells, index.model.encoder)
        for number, window in enumerate(grow_windows(index, Segment(0, False, start, cells), block, still)):
            proposed = propose_alignments(window, len(phases), phase)
            waiting += [(one._replace(shift=one.shift + off), number, 0.0) for one in proposed for off in (0, -1, 1)]
    seen = set()
    while waiting:
        alignment, number, to_beat = waiting.pop(0)
        if (alignment, number) in seen or not 0 <= number < len(edges) - 1:
            continue
        seen.add((alignment, number))
        cells = phases[-alignment.shift % len(phases)][edges[number] : edges[number + 1]]
        for tried in _measure(cells, start + edges[number], alignment, state):
            promise = float(np.maximum(tried.bits, 0).sum())
            if promise > 0:
                yield tried
            if promise > max(to_beat, _PROMISING_BITS):
                waiting += [(alignment._replace(shift=alignment.shift + step), number, promise) for step in (-1, 1)]
                waiting += [(alignment, number + step, 0.0) for step in (-1, 1)]


def _measure(cells: np.ndarray, start: int, alignment: Alignment, state: State) -> Iterator[AlignmentEvidence]:
    """Measure one alignment of `cells`, which begin at step `start`, against each segment that they overlap."""
    index = index_of(state)
    steps = -(-alignment.shift // index.descriptor.frames_per_step)
    begin = start + steps
    for placed in _reference_segments(state).segments[alignment.item, alignment.mirrored]:
        first, last = max(begin, placed.segment.start), min(begin + len(cells), placed.segment.stop)
        if first < last and placed.segment.shape[1:] == cells.shape[1:3]:
            source = read_cells(state.folder, placed, first, last)
            yield AlignmentEvidence(
                alignment, first - steps, copy_evidence(cells[first - begin : last - begin], source, index)
            )


@remembered
def _reference_segments(state: State) -> _ReferenceSegments:
    contents = state.read()
    segments: dict[tuple[int, bool], list[Placed]] = {}
    for placed in contents.placed():
        segments.setdefault(placed.segment[:2], []).append(placed)
    sizes = Counter(contents.settings.working_size(item.size) for item in contents.items)
    return _ReferenceSegments(segments, [size for size, _ in sizes.most_common()])
