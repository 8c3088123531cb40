"""From the cells of a window of time to its composition and its irregularity."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dask_sbc.blas import one_blas_thread
from dask_sbc.composition.gather import BlockFindings, Composition
from dask_sbc.composition.reference_index import Area, ReferenceIndex, block_areas
from dask_sbc.composition.search import Block, Exclusion
from dask_sbc.composition.shape_codes import OutlineCode, PriorCode, ShapeCode
from dask_sbc.engine.grid import CellGrid
from dask_sbc.engine.ignoring import ignored_cells
from dask_sbc.process_state import keeping_caches
from dask_sbc.shapes.prior import ShapePrior
from dask_sbc.store.records import Settings


@contextmanager
def in_process() -> Iterator[None]:
    """Compute as a worker does, on one BLAS thread, and leave nothing behind in the caller's process."""
    with one_blas_thread(), keeping_caches():
        yield


class Window(NamedTuple):
    """The cells (t, y, x, dimensions) from time step `start` on, of an item whose working size is `size`."""

    cells: np.ndarray
    start: int
    size: tuple[int, int]
    exclusion: Exclusion | None = None


class Composed(NamedTuple):
    """What became of the window that begins at time step `start`."""

    start: int
    composition: Composition
    irregularity: np.ndarray


@dataclass(frozen=True)
class Composer:
    """Composes windows from one reference. A cluster calls `search` and `gather` in tasks of their own.

    Without `outlines` the regions are not refined or priced: the irregularity is the same, and there are no bounds.
    """

    index: ReferenceIndex
    settings: Settings
    prior: ShapePrior | None = None
    outlines: bool = True

    @property
    def code(self) -> ShapeCode:
        plain = OutlineCode(self.settings.temporal)
        return plain if self.prior is None else PriorCode(self.prior, plain)

    def search(self, window: Window, area: Area) -> BlockFindings:
        """Find the regions of one block."""
        mask = self.settings.ignore
        ignored = None if mask is None else ignored_cells(mask, window.size, self.settings.descriptor.stride)
        block = Block(window.cells, window.start, area, ignored)
        if self.outlines:
            return self.index.search(block, self.code, window.exclusion)
        return self.index.grow(block, window.exclusion).without_regions()

    def gather(self, blocks: Sequence[BlockFindings], start: int) -> Composed:
        """Join the blocks of one window."""
        composition = self.index.gather(blocks, start, self.code)
        return Composed(start, composition, self.index.irregularity(composition.remaining))

    def compose(self, window: Window) -> Composed:
        areas = block_areas(window.cells.shape[:3], self.settings.block)
        return self.gather([self.search(window, area) for area in areas], window.start)

    def compose_windows(
        self, grid: CellGrid, edges: Sequence[int], exclusion: Exclusion | None = None
    ) -> Iterator[Composed]:
        """Describe and compose the windows of an item between the time steps `edges`, one at a time."""
        for start, stop in pairwise(edges):
            with in_process():  # not across the yield, where the caller's code runs
                cells = grid.chunk(start, stop).cells(self.index.model.encoder)
                composed = self.compose(Window(cells, start, grid.size, exclusion))
            yield composed


def search_work(shape: Sequence[int], settings: Settings) -> int:
    """The cost of searching cells of this shape, in cells of video."""
    return math.prod(shape) * settings.descriptor.work
