"""`masks extract`: masks from the blobs of fixed-camera video, and from the regions of results."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Unpack

import numpy as np
from scipy import ndimage

from dask_sbc.cluster.runner import Job
from dask_sbc.engine.options import check_size
from dask_sbc.engine.sources import FrameSelection, ProbedSource
from dask_sbc.errors import SbcError
from dask_sbc.flows.inputs import STAGED, Inputs, Reading, ReadingOptions, Sources, find_inputs, flatten_sources
from dask_sbc.flows.masks.collection import MaskReader, MasksRequest, MaskStream, check_shape, write_masks
from dask_sbc.imaging.background import Background, colour_distance, interior_blobs
from dask_sbc.media.pixels import to_bytes
from dask_sbc.media.source import Location, Source
from dask_sbc.shapes.grid import centre, stretch
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of, kind_of, read_manifest
from dask_sbc.store.records import scaled_size
from dask_sbc.store.results import Result, Results, kept_windows, read_window
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.shapes import MaskOrigin, Masks

MASKS_PER_WINDOW = 1000
_RANGE_FRAMES, _BACKGROUND_FRAMES = 600, 31
_TASK_CELLS = 100_000
_BRUSH = 3  # pixels; narrower gaps are closed, and narrower specks and wires removed


@dataclass(frozen=True)
class _ExtractRules:
    shape: tuple[int, ...]
    size: int
    threshold: float
    min_area: float
    every: int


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
    folder, rules = Folder.at(output), _ExtractRules(check_shape(shape), check_size(size), threshold, min_area, every)
    stores, others = [], []
    for name, source in flatten_sources(sources.url if isinstance(sources, Results) else sources):
        if isinstance(source, str) and kind_of(Folder.at(source)) == ResultsManifest.KIND:
            stores.append(Folder.at(source))
        else:
            others.append(source if name is None else {name: source})
    inputs = find_inputs(others, Reading(**reading), folder) if others or not stores else Inputs()
    videos = inputs.sources
    if not videos and not stores:
        raise SbcError(f"{folder}: every source is still being written")
    if videos and len(rules.shape) == 3:
        raise SbcError(f"{videos[0].url}: blobs are 2-D, and only regions can be 3-D; pass --shape HxW")
    windows = [window for store in stores for window in _region_readers(store, rules.shape, len(stores) > 1)]
    inputs.sources = [*videos, *dict.fromkeys(window.source for window in windows)]

    def readers(job: Job) -> Iterator[MaskReader]:
        for probed in sorted(job.probe(videos), key=lambda probed: probed.source.name):
            if probed.probe.frames >= 3:
                yield from _blob_readers(probed, rules)
            else:
                cause = f"{probed.source.url}: has too few frames to show a background"
                advice = "read folders of frames with --frames, and mask images with `masks ingest`"
                job.fail(probed.source, SbcError(f"{cause}; {advice}"))
        yield from windows

    if videos:
        if_empty = f"{videos[0].url}: no blobs were found; lower --threshold or --min-area"
    else:
        if_empty = f"{stores[0]}: holds no regions; score items that resemble the reference, with --keep all"
    key = key_of(videos, rules, [window.key for window in windows])
    masks = write_masks(MasksRequest("masks extract", key, rules, inputs, readers, if_empty), folder, overwrite)
    folder.remove(STAGED)
    return masks


def _blob_readers(probed: ProbedSource, rules: _ExtractRules) -> Iterator[MaskReader]:
    """One reader for each range of frames that share a background."""
    source, probe = probed.source, probed.probe
    size = scaled_size(probe.size, min(rules.size, *probe.size))
    for numbers in np.array_split(np.arange(probe.frames), math.ceil(probe.frames / _RANGE_FRAMES)):
        if len(frames := numbers[numbers % rules.every == 0]):
            spread = np.unique(np.linspace(numbers[0], numbers[-1], _BACKGROUND_FRAMES).astype(int))
            selections = FrameSelection.of(probed, frames, size), FrameSelection.of(probed, spread, size)
            key = key_of(source.name, source.revision, source.hints, rules, int(numbers[0]))
            yield MaskReader(source, key, partial(_read_blobs, rules, np.divide(probe.size, size), frames, *selections))


def _read_blobs(
    rules: _ExtractRules, scale: np.ndarray, numbers: np.ndarray, frames: FrameSelection, sample: FrameSelection
) -> MaskStream:
    """The blobs by which the `frames` differ from the `sample`'s background. `scale` converts to source pixels."""
    background = Background.estimate([to_bytes(frame) for frame in sample.read()])
    name, min_area = frames.source.name, rules.min_area * math.prod(frames.size)
    for frame, pixels in zip(numbers.tolist(), frames.read(), strict=True):
        differs = colour_distance(background.aligned(to_bytes(pixels)), background.picture) > rules.threshold
        cleaned = ndimage.grey_opening(ndimage.grey_closing(differs, _BRUSH), _BRUSH)
        blobs = ((box, blob) for box, blob in interior_blobs(cleaned, margin=1) if blob.sum() >= min_area)
        for number, ((y, x), blob) in enumerate(blobs):
            (y0, x0), (y1, x1) = np.floor(scale * (y.start, x.start)), np.ceil(scale * (y.stop, x.stop))
            origin = MaskOrigin(f"{name}/{frame}/{number}", name, frame, *map(int, (x0, y0, x1, y1)))
            yield centre(blob, rules.shape), origin


def _region_readers(store: Folder, shape: tuple[int, ...], name_store: bool) -> Iterator[MaskReader]:
    """One reader for each window of each scored item, if its regions were kept."""
    manifest = read_manifest(store, ResultsManifest)
    for item, result in Results(store.url).items():
        scored, source = manifest.scored[item], Source(f"{store.url}/{item}", "array", store.url, "")
        name = source.name if name_store else item
        load = min(scored.grid[0], scored.packed.pack.depth) * math.prod(scored.grid[1:]) / _TASK_CELLS
        for number in kept_windows(result):
            read = partial(_read_regions, result, name, shape, number)
            yield MaskReader(source, key_of(name, scored.key, shape, number), read, load)


def _read_regions(result: Result, item: str, shape: tuple[int, ...], window: int) -> MaskStream:
    pieces, table = read_window(result, window)
    boxes = ndimage.find_objects(pieces)
    slices = [
        (region, step)
        for region in table.itertuples()
        for step in range(len(pieces[boxes[region.piece - 1]]) if len(shape) == 2 else 1)
    ]
    # Every slice is equally likely, so that the sample has the distribution that the prior has to code.
    for chosen in np.sort(np.random.default_rng(window).permutation(len(slices))[:MASKS_PER_WINDOW]):
        region, step = slices[chosen]
        cells, frame, name = pieces[boxes[region.piece - 1]], region.start_frame, f"{item}/{window}/{region.piece}"
        if len(shape) == 2:
            frame += step * (region.end_frame + 1 - region.start_frame) // len(cells)
            cells, name = cells[step], f"{name}/{step}"
        origin = MaskOrigin(name, item, frame, region.x0, region.y0, region.x1, region.y1)
        yield stretch(cells == region.piece, shape), origin
