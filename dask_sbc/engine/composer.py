"""From the cells of a window of time to its composition and its irregularity."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dask_sbc.batching import batched_by_weight
from dask_sbc.composition.carrying import delayed, overlaid, repeat_window
from dask_sbc.composition.features.network import Network
from dask_sbc.composition.gather import BlockRegions, Composition
from dask_sbc.composition.model import Encoder
from dask_sbc.composition.reference_index import Area, ReferenceIndex, block_areas, window_edges
from dask_sbc.composition.search import Block, Exclusion
from dask_sbc.composition.shape_codes import OutlineCode, PriorCode, ShapeCode
from dask_sbc.composition.still import STILL_PERIOD, Window, windows_of
from dask_sbc.config import setting
from dask_sbc.detection.base import Picture
from dask_sbc.detection.channels.layout import Layout
from dask_sbc.detection.fusion import ChannelModels, ChannelScores, Fusion, PictureScores, VideoFusion, VideoScores
from dask_sbc.detection.observation import Observation
from dask_sbc.detection.schedule import STRETCH_STEPS
from dask_sbc.engine.accepted import AcceptedIndex
from dask_sbc.engine.grid import CellGrid, Chunk
from dask_sbc.engine.ignoring import cells_left_out
from dask_sbc.media.pixels import amplified
from dask_sbc.process_state import keeping_caches, one_blas_thread
from dask_sbc.shapes.prior import ShapePrior
from dask_sbc.store.records import Settings

_SAME_LIGHT = 0.03  # a smaller change in a picture's brightness may be its defect's
_SCORED_AT_ONCE = 1_000_000  # velocities. The channels' maps for so many take about 25 MB.


@contextmanager
def in_process() -> Iterator[None]:
    """Compute as a worker does, on one BLAS thread, and leave nothing behind in the caller's process."""
    with one_blas_thread(), keeping_caches():
        yield


class ComposedWindow(NamedTuple):
    """The window that begins at time step `start`. `causes` index `Settings.causes`, if there are several channels.

    Of video with channels, `moving` marks the cells through which something passes.
    """

    start: int
    composition: Composition
    irregularity: np.ndarray
    causes: np.ndarray | None = None
    moving: np.ndarray | None = None

    def repeated(self) -> "ComposedWindow":
        """The next window, if that `repeats`."""
        return self._replace(start=self.start + len(self.irregularity), composition=repeat_window(self.composition))


class ChannelScorer(NamedTuple):
    """A reference's channels and their fusion. `pretrained` is its network, with what composes that one's features."""

    models: ChannelModels
    fusion: Fusion
    pretrained: tuple[Network, "Composer"] | None = None

    def describe(self, chunk: Chunk, encoder: Encoder) -> list[Window]:
        """The windows with their `ChannelScores`. One `repeats` only if those do too."""
        ignored = cells_left_out(chunk.settings, chunk.selection.size)
        if not isinstance(self.fusion, VideoFusion):
            cells = chunk.cells(encoder, frames := list(chunk.frames()))
            for layout in (channel for channel in self.models.channels if isinstance(channel, Layout)):
                if abs((gain := layout.gain(cells[0], encoder)) - 1) > _SAME_LIGHT:
                    cells = chunk.cells(encoder, [amplified(frames[0], gain)])
            maps = self.models.score(Picture(cells[0], self._compose_pretrained(chunk)))
            return [Window(cells, 0, scores=PictureScores(maps, ignored))]
        windows, observation = chunk.observe(encoder.encode)
        groups = list(batched_by_weight(windows, _weight_in_run, _steps_at_once(observation)))
        runs = [range(group[0].start, group[-1].steps.stop) for group in groups]
        prepared = self.fusion.prepare(self.models.score_video(observation, runs), chunk.shape[1:], ignored)
        described = []
        for group, run, (scores, repeats) in zip(groups, runs, prepared, strict=True):
            for window in group:
                own = scores.during(slice(window.start - run.start, window.steps.stop - run.start))
                described.append(window._replace(repeats=window.repeats and repeats, scores=own))
        return described

    def combine(self, irregularity: np.ndarray, scores: ChannelScores) -> tuple[np.ndarray, np.ndarray]:
        """From the composition's irregularity and the other channels' scores: that of all, and its causes."""
        clip = (irregularity, scores.active) if isinstance(scores, VideoScores) else irregularity
        return self.fusion.combine(self.models.channels[0].score(clip), scores, irregularity > 0)

    def _compose_pretrained(self, chunk: Chunk) -> np.ndarray | None:
        if self.pretrained is None:
            return None
        network, composer = self.pretrained
        seen = chunk.pretrained(lambda: network)
        (window,) = composer.compose_run(composer.describe(seen), seen.selection.size)
        return np.asarray(window.irregularity[0])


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
    channels: ChannelScorer | None = None
    accepted: AcceptedIndex | None = None

    @property
    def code(self) -> ShapeCode:
        plain = OutlineCode(self.settings.temporal)
        return plain if self.prior is None else PriorCode(self.prior, plain)

    def describe(self, chunk: Chunk) -> list[Window]:
        if self.channels is not None:
            return self.channels.describe(chunk, self.index.model.encoder)
        return windows_of(chunk.cells(self.index.model.encoder), chunk.edges)

    def search(
        self, window: Window, area: Area, size: tuple[int, int], exclusion: Exclusion | None = None
    ) -> BlockRegions:
        """Find the regions of one block, of an item of this working size."""
        block = Block(window.cells, window.start, area, cells_left_out(self.settings, size))
        findings = self._search_moving(block, window, exclusion) if window.period else self._search(block, exclusion)
        return findings._replace(excused=self.accepted and self.accepted.suppressed(block, findings.remaining))

    def _search(self, block: Block, exclusion: Exclusion | None) -> BlockRegions:
        if self.outlines:
            return self.index.search(block, self.code, exclusion)
        return self.index.grow(block, exclusion).without_regions()

    def _search_moving(self, block: Block, window: Window, exclusion: Exclusion | None) -> BlockRegions:
        """Search the part of a block that lies in the window's box. The rest keeps the regions of the period."""
        assert window.period is not None
        period, (steps, *sides) = window.period, block.area
        if (key := (*block.corner, steps.stop)) not in period.found:
            ignored = period.changing if block.ignored is None else period.changing | block.ignored
            first = slice(0, STILL_PERIOD), *block.area[1:]
            period.found[key] = self._search(
                Block(period.repeated(steps.stop), period.steps.start, first, ignored), exclusion
            )
        findings = delayed(period.found[key], block.start - period.steps.start)
        rows, columns = (
            slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(sides, window.box, strict=True)
        )
        if rows.start >= rows.stop or columns.start >= columns.stop:
            return findings
        return overlaid(findings, self._search(block._replace(area=(steps, rows, columns)), exclusion))

    def gather(self, blocks: Sequence[BlockRegions], start: int, scores: ChannelScores | None = None) -> ComposedWindow:
        """Join the blocks of one window, and its scores in the other channels."""
        composition = self.index.gather(blocks, start, self.code)
        irregularity, causes = self.index.irregularity(composition.remaining), None
        if scores is not None and self.channels is not None:
            irregularity, causes = self.channels.combine(irregularity, scores)
        if self.accepted is not None:
            mask = self.accepted.mask(blocks, irregularity.shape)
            irregularity, causes = mask.apply(irregularity, causes, scores if isinstance(scores, VideoScores) else None)
        return ComposedWindow(start, composition, irregularity, causes, getattr(scores, "moving", None))

    def compose_run(
        self, run: Sequence[Window], size: tuple[int, int], exclusion: Exclusion | None = None
    ) -> list[ComposedWindow]:
        """Consecutive windows of an item of this working size."""
        composed: list[ComposedWindow] = []
        for window in run:
            areas = block_areas(window.cells.shape[:3], self.settings.block)
            blocks = [self.search(window, area, size, exclusion) for area in areas if not window.repeats]
            composed.append(self.gather(blocks, window.start, window.scores) if blocks else composed[-1].repeated())
        return composed

    def compose_windows(self, grid: CellGrid, edges: Sequence[int] = ()) -> Iterator[ComposedWindow]:
        """Describe and compose an item's windows, or those between the time steps `edges`, a bounded run at a time."""
        edges = edges or window_edges(grid.shape[0], self.settings.block[0])
        for run in runs_of_windows(edges, search_work(grid.shape[1:], self.settings)):
            with in_process():  # not across a yield, where the caller's code runs
                composed = self.compose_run(self.describe(grid.chunk_to_score(run[0], run[-1])), grid.size)
            yield from composed


def runs_to_score(steps: range, observation: Observation) -> list[range]:
    """Cut time steps into runs whose maps in all channels fit in memory."""
    length = _steps_at_once(observation)
    return [steps[first : first + length] for first in range(0, len(steps), length)]


def _weight_in_run(window: Window) -> float:
    """A window at rest is a run of its own, so that the next can share its scores."""
    return math.inf if window.is_still else len(window.cells)


def _steps_at_once(observation: Observation) -> int:
    return max(8, _SCORED_AT_ONCE // int(observation.velocities[0].size))


def runs_of_windows(edges: Sequence[int], work_per_step: int, limit: int | None = None) -> Iterator[list[int]]:
    """The edges of runs of windows that each fit `limit`, or else a span. A span is whole stretches if it can be."""
    if limit is None:
        limit, stretch = setting("span-cells"), STRETCH_STEPS * work_per_step
        if stretch < limit < math.inf:
            limit -= limit % stretch
    for run in batched_by_weight(pairwise(edges), lambda window: (window[1] - window[0]) * work_per_step, limit):
        yield [run[0][0], *(stop for _, stop in run)]


def search_work(shape: Sequence[int], settings: Settings) -> int:
    """The cost of searching cells of this shape, in cells of video."""
    return math.prod(shape) * settings.descriptor.work
