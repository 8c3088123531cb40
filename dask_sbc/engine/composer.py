"""From the cells of a window of time to its composition and its irregularity."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from dask_sbc.blas import one_blas_thread
from dask_sbc.composition.carrying import PERIOD, repeated
from dask_sbc.composition.gather import BlockFindings, Composition
from dask_sbc.composition.model import Encoder
from dask_sbc.composition.reference_index import Area, ReferenceIndex, block_areas
from dask_sbc.composition.search import Block, Exclusion
from dask_sbc.composition.shape_codes import OutlineCode, PriorCode, ShapeCode
from dask_sbc.config import setting
from dask_sbc.detection.balance import OtherMaps
from dask_sbc.detection.channels import read_in_runs
from dask_sbc.detection.experience import Experience
from dask_sbc.detection.surprise import Scales, Verdict
from dask_sbc.engine.accepted import Accepted
from dask_sbc.engine.grid import CellGrid, Chunk
from dask_sbc.engine.ignoring import cells_left_out
from dask_sbc.process_state import keeping_caches
from dask_sbc.shapes.prior import ShapePrior
from dask_sbc.store.records import Settings

_READ_AT_ONCE = 1_000_000  # velocities. The readings of so many take about 25 MB.


@contextmanager
def in_process() -> Iterator[None]:
    """Compute as a worker does, on one BLAS thread, and leave nothing behind in the caller's process."""
    with one_blas_thread(), keeping_caches():
        yield


class Window(NamedTuple):
    """The cells (t, y, x, dimensions) from time step `start` on, of an item whose working size is `size`.

    `still` (t, y, x) marks the cells at which nothing changes. If that is all of them, they repeat their first PERIOD.
    """

    cells: np.ndarray
    start: int
    size: tuple[int, int]
    exclusion: Exclusion | None = None
    still: np.ndarray | None = None


class Composed(NamedTuple):
    """What became of the window that begins at time step `start`. Without channels there are no `causes`."""

    start: int
    composition: Composition
    irregularity: np.ndarray
    causes: np.ndarray | None = None


class Described(NamedTuple):
    """The cells of a chunk, what the channels beside composition say of them, and which are still."""

    cells: np.ndarray
    verdict: Verdict | OtherMaps | None = None
    still: np.ndarray | None = None

    def during(self, rows: slice) -> "Described":
        still = None if self.still is None else self.still[rows]
        return Described(self.cells[rows], self.verdict and self.verdict.during(rows), still)


class OtherChannels(Protocol):
    """What a reference knows beside the cells that are composed."""

    def describe(self, chunk: Chunk, encoder: Encoder) -> Described: ...

    def combine(self, irregularity: np.ndarray, verdict: Any) -> tuple[np.ndarray, np.ndarray]:
        """From the composition's irregularity and the verdict on its window: that of all channels, and its causes."""


class VideoChannels(NamedTuple):
    experience: Experience
    scales: Scales

    def describe(self, chunk: Chunk, encoder: Encoder) -> Described:
        cells, observation, still = chunk.observe(encoder)
        steps, length = (
            range(chunk.start, chunk.start + chunk.steps),
            max(8, _READ_AT_ONCE // observation.velocities[0].size),
        )
        runs = (steps[first : first + length] for first in range(0, len(steps), length))
        ignored = cells_left_out(chunk.settings, chunk.selection.size)
        verdicts = [
            self.scales.judge(readings, cells.shape[1:3], ignored)
            for readings in read_in_runs(observation, runs, self.experience)
        ]
        return Described(cells, Verdict(*map(np.concatenate, zip(*verdicts, strict=True))), still)

    def combine(self, irregularity: np.ndarray, verdict: Verdict) -> tuple[np.ndarray, np.ndarray]:
        return self.scales.combine(irregularity, verdict)


@dataclass(frozen=True)
class Composer:
    """Composes windows from one reference. A cluster calls `describe`, `search` and `gather` in tasks of their own.

    Without `outlines` the regions are not refined or priced: the irregularity is the same, and there are no bounds.
    Without `channels` the irregularity is the composition's raw one.
    """

    index: ReferenceIndex
    settings: Settings
    prior: ShapePrior | None = None
    outlines: bool = True
    channels: OtherChannels | None = None
    accepted: Accepted | None = None

    @property
    def code(self) -> ShapeCode:
        plain = OutlineCode(self.settings.temporal)
        return plain if self.prior is None else PriorCode(self.prior, plain)

    def describe(self, chunk: Chunk) -> Described:
        encoder = self.index.model.encoder
        if self.channels is not None:
            return self.channels.describe(chunk, encoder)
        cells, still = chunk.cells_to_compose(encoder)
        return Described(cells, None, still)

    def search(self, window: Window, area: Area) -> BlockFindings:
        """Find the regions of one block."""
        block = Block(window.cells, window.start, area, cells_left_out(self.settings, window.size))
        still = None if window.still is None or window.exclusion or not window.still[0].any() else window.still[0]
        is_at_rest = still is not None and still.all()
        searched = block._replace(area=(slice(0, PERIOD), *area[1:])) if is_at_rest else block._replace(still=still)
        if self.outlines:
            findings = self.index.search(searched, self.code, window.exclusion, self.settings.shortcuts)
        else:
            findings = self.index.grow(searched, window.exclusion).without_regions()
        findings = repeated(findings, len(window.cells)) if is_at_rest else findings
        return findings._replace(excused=self.accepted and self.accepted.excused(block, findings.remaining))

    def gather(
        self, blocks: Sequence[BlockFindings], start: int, verdict: Verdict | OtherMaps | None = None
    ) -> Composed:
        """Join the blocks of one window, and the other channels' verdict on it."""
        composition = self.index.gather(blocks, start, self.code)
        irregularity, causes = self.index.irregularity(composition.remaining), None
        if verdict is not None and self.channels is not None:
            irregularity, causes = self.channels.combine(irregularity, verdict)
        if self.accepted is not None:
            irregularity = self.accepted.excuses(blocks, irregularity.shape).apply(irregularity, causes)
        return Composed(start, composition, irregularity, causes)

    def compose(self, window: Window, verdict: Verdict | OtherMaps | None = None) -> Composed:
        areas = block_areas(window.cells.shape[:3], self.settings.block)
        return self.gather([self.search(window, area) for area in areas], window.start, verdict)

    def compose_windows(self, grid: CellGrid, edges: Sequence[int]) -> Iterator[Composed]:
        """Describe and compose the windows of an item between the time steps `edges`, a bounded run at a time."""
        for run in runs_of_windows(edges, set(), search_work(grid.shape[1:], self.settings)):
            with in_process():  # not across a yield, where the caller's code runs
                described, composed = self.describe(grid.chunk_to_score(run[0], run[-1])), []
                for start, stop in pairwise(run):
                    cells, verdict, still = described.during(slice(start - run[0], stop - run[0]))
                    composed.append(self.compose(Window(cells, start, grid.size, None, still), verdict))
            yield from composed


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


def search_work(shape: Sequence[int], settings: Settings) -> int:
    """The cost of searching cells of this shape, in cells of video."""
    return math.prod(shape) * settings.descriptor.work
