"""From the cells of a window of time to its composition and its irregularity."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from dask_sbc.batching import batched_by_weight
from dask_sbc.composition.features.network import Network
from dask_sbc.composition.gather import BlockRegions, Composition
from dask_sbc.composition.model import Encoder
from dask_sbc.composition.reference_index import Area, ReferenceIndex, block_areas
from dask_sbc.composition.search import Block, Exclusion
from dask_sbc.composition.shape_codes import OutlineCode, PriorCode, ShapeCode
from dask_sbc.composition.still import STILL_PERIOD, WindowCells, repeat_period, repeat_window
from dask_sbc.config import setting
from dask_sbc.detection.base import Picture
from dask_sbc.detection.channels.layout import Layout
from dask_sbc.detection.fusion import ChannelModels, ChannelScores, Fusion, PictureScores, VideoFusion, VideoScores
from dask_sbc.detection.observation import STRETCH_STEPS, Observation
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


class Window(NamedTuple):
    """The cells (t, y, x, dimensions) from time step `start` on, of an item whose working size is `size`.

    `still` is that of `WindowCells`.
    """

    cells: np.ndarray
    start: int
    size: tuple[int, int]
    exclusion: Exclusion | None = None
    still: np.ndarray | None = None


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
        """The next window, if `Composer.repeats` holds for that."""
        return self._replace(start=self.start + len(self.irregularity), composition=repeat_window(self.composition))


class DescribedWindow(NamedTuple):
    """`WindowCells` with their scores in the channels beside composition. If it `repeats`, those do too."""

    cells: np.ndarray
    still: np.ndarray | None = None
    repeats: bool = False
    scores: ChannelScores | None = None


class ChannelScorer(NamedTuple):
    """A reference's channels and their fusion. `pretrained` is its network, with what composes that one's features."""

    models: ChannelModels
    fusion: Fusion
    pretrained: tuple[Network, "Composer"] | None = None

    def describe(self, chunk: Chunk, encoder: Encoder) -> list[DescribedWindow]:
        ignored = cells_left_out(chunk.settings, chunk.selection.size)
        if not isinstance(self.fusion, VideoFusion):
            cells = chunk.cells(encoder, frames := list(chunk.frames()))
            for layout in (channel for channel in self.models.channels if isinstance(channel, Layout)):
                if abs((gain := layout.gain(cells[0], encoder)) - 1) > _SAME_LIGHT:
                    cells = chunk.cells(encoder, [amplified(frames[0], gain)])
            maps = self.models.score(Picture(cells[0], self._compose_pretrained(chunk)))
            return [DescribedWindow(cells, scores=PictureScores(maps, ignored))]
        windows, observation = chunk.observe(encoder)
        located = zip(windows, starmap(range, pairwise(chunk.edges)), strict=True)
        groups = list(batched_by_weight(located, _weight_in_run, _steps_at_once(observation)))
        runs = [range(first.start, last.stop) for (_, first), (_, last) in ((one[0], one[-1]) for one in groups)]
        prepared = self.fusion.prepare(self.models.score_video(observation, runs), chunk.shape[1:], ignored)
        described = []
        for group, run, (scores, repeats) in zip(groups, runs, prepared, strict=True):
            for window, steps in group:
                own = scores.during(slice(steps.start - run.start, steps.stop - run.start))
                described.append(DescribedWindow(window.cells, window.still, window.repeats and repeats, own))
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
        (window,) = composer.compose_run(composer.describe(seen), [0], seen.selection.size)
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

    def describe(self, chunk: Chunk) -> list[DescribedWindow]:
        if self.channels is not None:
            return self.channels.describe(chunk, self.index.model.encoder)
        return [DescribedWindow(*window) for window in chunk.windows(self.index.model.encoder)]

    def repeats(self, window: DescribedWindow, exclusion: Exclusion | None) -> bool:
        """Whether a window need not be searched, since its result is that of the one before it."""
        return window.repeats and self._may_carry(exclusion)

    def _may_carry(self, exclusion: Exclusion | None) -> bool:
        """A region that is carried forward might enter what is excluded."""
        return exclusion is None or not self.outlines

    def search(self, window: Window, area: Area) -> BlockRegions:
        """Find the regions of one block."""
        block = Block(window.cells, window.start, area, cells_left_out(self.settings, window.size))
        still = window.still if self._may_carry(window.exclusion) else None
        is_at_rest = still is not None and still.all()
        searched = (
            block._replace(area=(slice(0, STILL_PERIOD), *area[1:])) if is_at_rest else block._replace(still=still)
        )
        if self.outlines:
            findings = self.index.search(searched, self.code, window.exclusion)
        else:
            findings = self.index.grow(searched, window.exclusion).without_regions()
        findings = repeat_period(findings, len(window.cells)) if is_at_rest else findings
        return findings._replace(excused=self.accepted and self.accepted.suppressed(block, findings.remaining))

    def gather(self, blocks: Sequence[BlockRegions], start: int, scores: ChannelScores | None = None) -> ComposedWindow:
        """Join the blocks of one window, and its scores in the other channels."""
        composition = self.index.gather(blocks, start, self.code)
        irregularity, causes = self.index.irregularity(composition.remaining), None
        if scores is not None and self.channels is not None:
            irregularity, causes = self.channels.combine(irregularity, scores)
        if self.accepted is not None:
            irregularity = self.accepted.mask(blocks, irregularity.shape).apply(irregularity, causes)
        return ComposedWindow(start, composition, irregularity, causes, getattr(scores, "moving", None))

    def compose(self, window: Window, scores: ChannelScores | None = None) -> ComposedWindow:
        areas = block_areas(window.cells.shape[:3], self.settings.block)
        return self.gather([self.search(window, area) for area in areas], window.start, scores)

    def compose_run(
        self,
        run: Sequence[DescribedWindow],
        starts: Sequence[int],
        size: tuple[int, int],
        exclusion: Exclusion | None = None,
    ) -> list[ComposedWindow]:
        """Consecutive windows, which begin at the time steps `starts`."""
        composed: list[ComposedWindow] = []
        for window, start in zip(run, starts, strict=True):
            if self.repeats(window, exclusion):
                composed.append(composed[-1].repeated())
            else:
                composed.append(self.compose(Window(window.cells, start, size, exclusion, window.still), window.scores))
        return composed

    def compose_windows(self, grid: CellGrid, edges: Sequence[int]) -> Iterator[ComposedWindow]:
        """Describe and compose the windows of an item between the time steps `edges`, a bounded run at a time."""
        for run in runs_of_windows(edges, search_work(grid.shape[1:], self.settings)):
            with in_process():  # not across a yield, where the caller's code runs
                composed = self.compose_run(self.describe(grid.chunk_to_score(run[0], run[-1])), run[:-1], grid.size)
            yield from composed


def runs_to_score(steps: range, observation: Observation) -> list[range]:
    """Cut time steps into runs whose maps in all channels fit in memory."""
    length = _steps_at_once(observation)
    return [steps[first : first + length] for first in range(0, len(steps), length)]


def _weight_in_run(located: tuple[WindowCells, range]) -> float:
    """A window at rest is a run of its own, so that the next can share its scores."""
    window, steps = located
    return math.inf if window.is_at_rest else len(steps)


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
