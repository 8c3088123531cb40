"""The graph that composes a span of windows: describe it once, search it tile by tile, and gather.

    describe ──┬── search ──┬── gather
               ├── search ──┤
               └── search ──┘

Blocks and windows are fixed by the reference. Spans and tiles only group them into tasks, and change no result.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from distributed import Client, Future

from dask_sbc.batching import batched_by_weight
from dask_sbc.cluster.jobs import Work, submit
from dask_sbc.composition.gather import BlockFindings, Composition
from dask_sbc.composition.model import Encoder
from dask_sbc.composition.reference_index import Area, ReferenceIndex, block_areas, descriptor_for
from dask_sbc.composition.search import Block, Exclusion
from dask_sbc.composition.shape_codes import OutlineCode, PriorCode, ShapeCode
from dask_sbc.config import setting
from dask_sbc.engine.ignoring import ignored_cells
from dask_sbc.errors import SbcError, attempt
from dask_sbc.flows.reference.worker_cache import index_of
from dask_sbc.shapes.prior import ShapePrior
from dask_sbc.store.contents import State
from dask_sbc.store.records import Settings


class Query(Protocol):
    """Time steps of an item that can give their descriptors."""

    @property
    def shape(self) -> tuple[int, int, int]: ...

    def cells(self, encoder: Encoder) -> np.ndarray: ...


class Composer(NamedTuple):
    """What spans are composed from, and how their regions are priced. Calibration needs no `outlines`."""

    state: State
    settings: Settings
    prior: ShapePrior | None = None
    outlines: bool = True

    def reference(self) -> ReferenceIndex:
        return index_of(self.state)

    def code(self) -> ShapeCode:
        plain = OutlineCode(self.settings.temporal)
        return plain if self.prior is None else PriorCode(self.prior, plain)

    def search(self, block: Block, exclusion: Exclusion | None) -> BlockFindings:
        if not self.outlines:
            return self.reference().grow(block, exclusion).without_regions()
        return self.reference().search(block, self.code(), exclusion)

    def work(self, shape: Sequence[int]) -> int:
        return math.prod(shape) * descriptor_for(self.settings.temporal).work


class WindowRun(NamedTuple):
    """Consecutive windows of one item of the working `size`, between the time steps `edges`.

    `keep` runs on a worker with each window's first step, composition and irregularity. What it returns is sent
    to the client.
    """

    name: str
    query: Query
    size: tuple[int, int]
    edges: Sequence[int]
    composer: Composer
    keep: Callable[[int, Composition, np.ndarray], Any]
    exclusion: Exclusion | None = None


class _Target(NamedTuple):
    """A block: its part, its window's place in that part's cells and in the item, and its area."""

    part: int
    rows: slice
    start: int
    area: Area
    size: tuple[int, int]
    exclusion: Exclusion | None


def runs_of_windows(
    edges: Sequence[int], skip: set[int], work_per_step: int, limit: int | None = None
) -> Iterator[list[int]]:
    """The edges of runs of consecutive windows that each fit a span, leaving out the windows that start in `skip`."""
    run: list[int] = []
    for start, stop in pairwise(edges):
        if run and (start in skip or (stop - run[0]) * work_per_step > setting("span-cells", limit)):
            yield run
            run = []
        if start not in skip:
            run = [*(run or [start]), stop]
    if run:
        yield run


def spans_of(parts: Iterable[WindowRun]) -> Iterator[list[WindowRun]]:
    """Group consecutive parts that share a composer."""
    limit = setting("span-cells")
    for _, alike in groupby(parts, lambda part: part.composer.state):
        yield from batched_by_weight(alike, lambda part: max(part.composer.work(part.query.shape), limit / 64), limit)


def submit_span(client: Client, span: Sequence[WindowRun]) -> Future:
    """A future of one outcome for each part: what `keep` returned for each window, or the source's error."""
    composer = span[0].composer
    described = submit(client, "describe", _describe, [part.query for part in span], composer)
    targets = (
        _Target(number, slice(start - part.edges[0], stop - part.edges[0]), start, area, part.size, part.exclusion)
        for number, part in enumerate(span)
        for start, stop in pairwise(part.edges)
        for area in block_areas((stop - start, *part.query.shape[1:]), composer.settings.block)
    )
    tiles = batched_by_weight(
        targets, lambda t: composer.work([s.stop - s.start for s in t.area]), setting("tile-cells")
    )
    searched = [submit(client, "search", _search, described, tile, composer) for tile in tiles]
    return submit(client, "gather", _gather, searched, [part.keep for part in span], composer)


COMPOSE = Work(submit_span)


def _describe(queries: Sequence[Query], composer: Composer) -> list[np.ndarray | SbcError]:
    encoder = composer.reference().model.encoder
    return [attempt(query.cells, encoder) for query in queries]


_Found = tuple[int, int, BlockFindings | SbcError]


def _search(described: Sequence[np.ndarray | SbcError], tile: Sequence[_Target], composer: Composer) -> list[_Found]:
    mask = composer.settings.ignore
    found: list[_Found] = []
    for part, rows, start, area, size, exclusion in tile:
        cells = described[part]
        if isinstance(cells, SbcError):
            found.append((part, start, cells))
        else:
            block = Block(cells[rows], start, area, None if mask is None else ignored_cells(mask, size))
            found.append((part, start, composer.search(block, exclusion)))
    return found


def _gather(tiles: Sequence[Sequence[_Found]], keepers: Sequence[Callable[..., Any]], composer: Composer) -> list[Any]:
    index, code = composer.reference(), composer.code()
    outcomes: list[Any] = [[] for _ in keepers]
    windows: dict[tuple[int, int], list[BlockFindings]] = {}
    for part, start, findings in (found for tile in tiles for found in tile):
        if isinstance(findings, SbcError):
            outcomes[part] = findings
        else:
            windows.setdefault((part, start), []).append(findings)
    for (part, start), blocks in windows.items():
        composed = index.gather(blocks, start, code)
        outcomes[part].append(keepers[part](start, composed, index.irregularity(composed.remaining)))
    return outcomes
