"""`masks extract`: masks from the blobs of fixed-camera video, and from the regions of results."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Unpack

import numpy as np
from scipy import ndimage

from dask_sbc.batching import batched_by_weight
from dask_sbc.cluster.run import Run
from dask_sbc.composition.reference_index import window_edges
from dask_sbc.engine.options import check_size
from dask_sbc.engine.sources import FrameSelection, ProbedSource
from dask_sbc.errors import SbcError
from dask_sbc.flows.inputs.finding import STAGED, Reading, ReadingOptions, Sources, find_inputs, flatten_sources
from dask_sbc.flows.inputs.probing import noting_in, probe_all
from dask_sbc.flows.masks.collection import Job, Request, check_shape, collect
from dask_sbc.media.blobs import background_of, find_blobs
from dask_sbc.media.source import Location, Source
from dask_sbc.media.timeline import source_seconds
from dask_sbc.shapes.grid import centre, stretch
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of, kind_of, read_manifest
from dask_sbc.store.masks import Masks, Origin
from dask_sbc.store.records import scaled_size
from dask_sbc.store.result import Result
from dask_sbc.store.results import Results
from dask_sbc.store.results_manifest import ResultsManifest

MASKS_PER_WINDOW = 1000
_RANGE_FRAMES, _BACKGROUND_FRAMES = 600, 31
_JOB_CELLS = 100_000


@dataclass(frozen=True)
class _Rules:
    shape: tuple[int, ...]
    size: int
    threshold: float
    min_area: float
    every: int


@dataclass(frozen=True)
class _FrameRange:
    """Frames of a video that share one background."""

    name: str
    key: str
    rules: _Rules
    size: tuple[int, int]
    frames: np.ndarray
    selection: FrameSelection
    background: FrameSelection

    def masks(self) -> Iterator[tuple[np.ndarray, Origin]]:
        background, rules = background_of(self.background.read()), self.rules
        scale = np.divide(self.size, self.selection.size)
        for frame, pixels in zip(self.frames.tolist(), self.selection.read(), strict=True):
            blobs = find_blobs(pixels, background, rules.threshold, rules.min_area * math.prod(self.selection.size))
            for number, (blob, box) in enumerate(blobs):
                (y0, x0), (y1, x1) = np.floor(box[:2] * scale), np.ceil(box[2:] * scale)
                origin = Origin(f"{self.name}/{frame}/{number}", self.name, frame, *map(int, (x0, y0, x1, y1)))
                yield centre(blob, rules.shape), origin


@dataclass(frozen=True)
class _Window:
    """The regions in one window of a scored item. `seconds` is an interval of time that covers the window."""

    name: str
    key: str
    shape: tuple[int, ...]
    result: Result
    number: int
    steps: slice
    seconds: tuple[float, float]
    cells: int

    def masks(self) -> Iterator[tuple[np.ndarray, Origin]]:
        pieces = self.result.pieces[self.steps].compute(scheduler="synchronous")
        table, boxes = self.result.regions(*self.seconds), ndimage.find_objects(pieces)
        slices = [
            (region, step)
            for region in table[table.window == self.number].itertuples()
            for step in range(_depth(boxes[region.piece - 1]) if len(self.shape) == 2 else 1)
        ]
        # An even chance for every slice keeps the sample true to what the prior has to code.
        for chosen in np.sort(np.random.default_rng(self.number).permutation(len(slices))[:MASKS_PER_WINDOW]):
            region, step = slices[chosen]
            box, name = boxes[region.piece - 1], f"{self.name}/{self.number}/{region.piece}"
            cells, frame = pieces[box], region.start_frame
            if len(self.shape) == 2:
                frame += step * (region.end_frame + 1 - region.start_frame) // len(cells)
                cells, name = cells[step], f"{name}/{step}"
            origin = Origin(name, self.name, frame, region.x0, region.y0, region.x1, region.y1)
            yield stretch(cells == region.piece, self.shape), origin


def extract_masks(
    sources: Sources,
    output: Location,
    *,
    shape: Sequence[int] = (32, 32),
    size: int = 360,
    threshold: float = 30,
    min_area: float = 0.001,
    every: int = 1,
    overwrite: bool = False,
    **reading: Unpack[ReadingOptions],
) -> Masks:
    """Make a store of masks from what moves in fixed-camera videos, or from the regions of results stores.

    Parameters
    ----------
    sources
        Videos, as `ingest` takes them, or results stores.
    output
        The store to write. An interrupted run resumes.
    shape
        The masks' grid. A blob keeps its aspect. A region's box is stretched to the grid: to (T, H, W) as a whole,
        or to (H, W) one time slice at a time.
    size, threshold, min_area, every
        For videos: the cap on the shorter side, the difference from the background that is foreground (of 255),
        the smallest blob as a share of the frame, and the step from one frame to the next.
    overwrite
        Read the sources anew, and replace whatever masks are there.
    **reading
        `root`, `frames`, `axes`, `value_range` and `source_fps`: how videos are named and read.
    """
    if not (0 <= threshold < 255 and 0 <= min_area < 1 and every >= 1):
        raise SbcError("--threshold must be from 0 to 254, --min-area from 0 to below 1, and --every at least 1")
    folder, rules = Folder.at(output), _Rules(check_shape(shape), check_size(size), threshold, min_area, every)
    stores, others = [], []
    for name, source in flatten_sources(sources.url if isinstance(sources, Results) else sources):
        if isinstance(source, str) and _is_results(Folder.at(source)):
            stores.append(Folder.at(source))
        else:
            others.append(source if name is None else {name: source})
    inputs = find_inputs(others, Reading(**reading), folder) if others or not stores else None
    videos = [] if inputs is None else inputs.sources
    if not videos and not stores:
        raise SbcError(f"{folder}: every source is still being written")
    if videos and len(rules.shape) == 3:
        raise SbcError(f"{videos[0].url}: blobs are 2-D, and only regions can be 3-D; pass --shape HxW")
    windows = [window for store in stores for window in _windows(store, rules.shape, len(stores) > 1)]

    def jobs(run: Run, failed: dict[str, str]) -> Iterator[Job]:
        if inputs is not None:
            inputs.stage()
        yield from _video_jobs(run, videos, rules, failed)
        yield from batched_by_weight(windows, lambda window: window.cells, _JOB_CELLS)

    if videos:
        if_empty = f"{videos[0].url}: no blobs were found; lower --threshold or --min-area"
    else:
        if_empty = f"{stores[0]}: holds no regions; score items that resemble the reference"
    key = key_of(videos, rules, [window.key for window in windows])
    sees = [store.url for store in stores] + [video.url for video in videos]
    masks = collect(Request("masks extract", key, jobs, if_empty, {"rules": rules}, sees), folder, overwrite)
    folder.remove(STAGED)
    return masks


def _is_results(folder: Folder) -> bool:
    return kind_of(folder) == ResultsManifest.KIND


def _depth(box: tuple[slice, ...]) -> int:
    return int(box[0].stop - box[0].start)


def _video_jobs(run: Run, sources: list[Source], rules: _Rules, failed: dict[str, str]) -> Iterator[Job]:
    for probed in sorted(probe_all(run, sources, noting_in(failed)), key=lambda probed: probed.source.name):
        source = probed.source
        if probed.probe.frames < 3:
            failed[source.name] = (
                f"{source.url}: has too few frames to show a background; read folders of frames with --frames, "
                "and mask images with `masks ingest`"
            )
        else:
            yield from ([frames] for frames in _frame_ranges(probed, rules))


def _frame_ranges(probed: ProbedSource, rules: _Rules) -> Iterator[_FrameRange]:
    source, probe = probed.source, probed.probe
    size = scaled_size(probe.size, min(rules.size, *probe.size))
    for numbers in np.array_split(np.arange(probe.frames), -(-probe.frames // _RANGE_FRAMES)):
        if len(frames := numbers[numbers % rules.every == 0]):
            spread = np.unique(np.linspace(numbers[0], numbers[-1], _BACKGROUND_FRAMES).astype(int))
            selections = FrameSelection.of(probed, frames, size), FrameSelection.of(probed, spread, size)
            key = key_of(source.name, source.revision, source.hints, rules, int(numbers[0]))
            yield _FrameRange(source.name, key, rules, probe.size, frames, *selections)


def _windows(store: Folder, shape: tuple[int, ...], name_store: bool) -> Iterator[_Window]:
    manifest = read_manifest(store, ResultsManifest)
    for item, result in Results(store.url).items():
        scored, name = manifest.scored[item], f"{store.url}/{item}" if name_store else item
        (steps, *frame), depth = scored.grid, int(result.pieces.chunksize[0])
        step_seconds = scored.item.footage_seconds / steps
        for number, (start, stop) in enumerate(pairwise(window_edges(steps, depth))):
            key = key_of(name, scored.key, shape, number)
            # Three windows' tables cost little, and no rounding of times can then lose a region.
            footage = (start - depth / 2) * step_seconds, (stop + depth / 2) * step_seconds
            seconds = tuple(source_seconds(footage, scored.item.pauses).tolist())
            yield _Window(
                name, key, shape, result, number, slice(start, stop), seconds, (stop - start) * math.prod(frame)
            )
