"""Events that were accepted as normal: cutting one out, and searching them as a second reference for their places."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.composition.gather import BlockRegions
from dask_sbc.composition.growth import UNASSIGNED
from dask_sbc.composition.reference_index import ReferenceIndex
from dask_sbc.composition.search import IGNORED, Block, Exclusion
from dask_sbc.composition.shard import Segment, build_shard
from dask_sbc.detection.channels import ChannelType, causes_named
from dask_sbc.detection.channels.appearance import Appearance
from dask_sbc.detection.channels.still import Still
from dask_sbc.detection.events import MOVING
from dask_sbc.detection.fusion import TRAITS, PictureFusion, VideoFusion
from dask_sbc.detection.suppression import MARGIN_CELLS, SuppressionMask, at_peaks, suppressed_causes
from dask_sbc.engine.grid import CellGrid
from dask_sbc.process_state import one_blas_thread
from dask_sbc.store.contents import Contents
from dask_sbc.store.extents import Event
from dask_sbc.store.reference import AlarmModel
from dask_sbc.store.reference_arrays import AcceptedExcerpt

if TYPE_CHECKING:
    from dask_sbc.engine.composer import Composer

_MOST_STEPS, _STILL_STEPS, _SNAPSHOTS = 256, 32, 24
_MOST_SEARCHES = 2
"""In one block, so many accepted events are compared with the reference as it was before them."""


def excerpt_of(
    event: Event, threshold: float, grid: CellGrid, composer: "Composer"
) -> tuple[AcceptedExcerpt, tuple[str, ...], tuple[float, ...]]:
    """Cut out an event's cells above the hysteresis level, with a margin. Of a long one, only those around its peak.

    Also return the channels that they raised, and in video their peaks in each of TRAITS.
    """
    settings, steps = grid.settings, _steps_of(event, grid)
    level = threshold * min(cause.rule.hysteresis for cause in causes_named(settings.causes, settings.temporal))
    with one_blas_thread():  # as in scoring
        described = composer.describe(grid.chunk_to_score(steps.start, steps.stop))
        windows = composer.compose_run(described, grid.size)
    box = np.zeros(grid.shape[1:], np.bool_)
    down, across = np.divide(grid.size, grid.probed.probe.size) / grid.descriptor.stride
    box[int(event.y0 * down) : int(event.y1 * down) + 1, int(event.x0 * across) : int(event.x1 * across) + 1] = True
    irregularity = np.concatenate([window.irregularity for window in windows])
    irregularity *= _with_fainter_parts(box, irregularity, level) if settings.temporal else box
    raised = irregularity > level
    causes = np.concatenate([window.causes for window in windows])[raised] if settings.causes else ()
    names = {settings.channels[0], *(settings.causes[cause] for cause in np.unique(causes))}

    # If no cell is raised, the reference has learned the event since it was found, and the whole box is kept.
    shown = ndimage.maximum_filter(raised | (box & ~raised.any()), (5, 2 * MARGIN_CELLS + 1, 2 * MARGIN_CELLS + 1))
    _, rows, columns = ndimage.find_objects(shown.astype(np.uint8))[0]
    features = [one[rows, columns].astype(np.float16) for one in grid.chunk(steps.start, steps.stop).features()]
    stills = np.zeros((0, 3, 1, 1), np.uint8)
    if names & {Still.name, Appearance.name}:
        spread = np.linspace(steps.start, steps.stop - 1, _SNAPSHOTS).astype(np.intp).tolist()
        snapshots = grid.snapshot_reader(sorted(set(map(grid.schedule.snapshot_at, spread))))()
        stills = np.array([np.median(snapshots, axis=0), *snapshots], np.uint8)
    place, peaks = np.asarray(shown.any(axis=0)), at_peaks(irregularity, irregularity)
    speeds = 0 * peaks
    if settings.is_observed:  # a score falls as the reference learns, and a speed stays what it was
        peaks, speeds = speeds, at_peaks(irregularity, np.concatenate([one.scores.speeds for one in described]))
    excerpt = AcceptedExcerpt(np.stack(features), shown[:, rows, columns], place, peaks, stills, level, speeds)
    traits = [(one.scores.traits * place).max(axis=(0, 2, 3)) for one in described if settings.is_observed]
    return excerpt, tuple(sorted(names)), tuple(np.max(traits, axis=0).tolist() if traits else ())


def _with_fainter_parts(box: np.ndarray, irregularity: np.ndarray, level: float) -> np.ndarray:
    """The cells (t, y, x) of an event. Its `box` has only the strongest, such as the paddlers and not their boat."""
    faint = (irregularity > level) & (box | (irregularity < MOVING.core * (irregularity * box).max()))
    return np.array([ndimage.binary_propagation(cells & box, mask=cells) | box for cells in faint])


def _steps_of(event: Event, grid: CellGrid) -> range:
    table = grid.steps(0, grid.shape[0])
    first, peak = np.searchsorted(table["end_frame"], [event.start_frame, event.peak_frame]).tolist()
    end = int(np.searchsorted(table["start_frame"], event.end_frame, side="right"))
    length = min(end - first, _STILL_STEPS if event.kind == Still.name else _MOST_STEPS)
    start = min(max(peak - length // 2, first), end - length)
    return range(start, start + length)


class AcceptedIndex(NamedTuple):
    """An index with a segment for each of the `excerpts`, whose `causes` are bit masks over the `channels`.

    `known_items` has the number of items that the `whole` reference had before each, or 0 if it has learned none since.
    `traits` (n, TRAITS) has their peaks in those channels, which are infinite if they are not known.
    """

    reference: ReferenceIndex
    excerpts: Sequence[AcceptedExcerpt]
    causes: np.ndarray
    channels: Sequence[ChannelType]
    whole: ReferenceIndex
    known_items: np.ndarray
    traits: np.ndarray

    @classmethod
    def of(
        cls,
        excerpts: Sequence[AcceptedExcerpt],
        alarms: AlarmModel,
        reference: ReferenceIndex,
        contents: Contents,
    ) -> "AcceptedIndex":
        model, settings, records = reference.model, contents.settings, alarms.accepted
        # Whatever else went on in an excerpt's box is blanked, or it would be accepted too.
        volumes = [model.encoder.encode(one.features.astype(np.float32)) * one.shown[..., None] for one in excerpts]
        shard = build_shard([Segment(n, False, 0, cells) for n, cells in enumerate(volumes)], model.null, model.keys)
        index = replace(reference, shard_count=1, shard=[shard].__getitem__, router=None)
        causes = [sum(1 << n for n, name in enumerate(settings.channels) if name in one.causes) for one in records]
        kept = [one._replace(features=np.zeros(0), shown=np.zeros(0)) for one in excerpts]
        traits = np.array([one.traits or [np.inf] * len(TRAITS) for one in records])
        for number, then in enumerate(one.fusion for one in records):
            if isinstance(now := alarms.fusion, VideoFusion) and isinstance(then, VideoFusion):
                for trait, bits in enumerate(records[number].traits):
                    traits[number, trait] = now.converted(bits, then, TRAITS[trait])
            elif isinstance(now, PictureFusion):  # format 2 does not say in which bits its peaks are
                peaks = kept[number].peaks
                most = now.converted(peaks, then) if isinstance(then, PictureFusion) else np.full_like(peaks, np.inf)
                kept[number] = kept[number]._replace(peaks=most)
        known = [one.known_items * (one.known_items < len(contents.items)) for one in records]
        return cls(index, kept, np.array(causes), settings.channel_types, reference, np.array(known), traits)

    def places(self, cells: Sequence[int]) -> np.ndarray:
        """Each excerpt's place (n, y, x) in an item of these cells (y, x). One of another shape has none."""
        nowhere = np.zeros(cells, np.bool_)
        return np.array([one.place if one.place.shape == nowhere.shape else nowhere for one in self.excerpts])

    def suppressed(self, block: Block, remaining: np.ndarray) -> np.ndarray:
        """The `suppressed_causes` of a block, of which the reference leaves `remaining` bits unexplained."""
        places = self.places(block.cells.shape[1:3])
        elsewhere = np.asarray(~places.any(axis=0))
        block = block._replace(ignored=elsewhere if block.ignored is None else elsewhere | block.ignored)
        if block.left_out.all():
            return np.zeros(remaining.shape, np.uint8)
        grown = self.reference.grow(block)
        owners = np.append(grown.shifts[:, 0], UNASSIGNED)[grown.assignments.owner].reshape(remaining.shape)
        y, x = np.ogrid[block.area[1], block.area[2]]
        causes = self.causes[owners] * (places[owners, y, x] & (owners != UNASSIGNED))
        by_reference = self.reference.irregularity(np.where(block.left_out, IGNORED, remaining))
        by_excerpts = self.reference.irregularity(grown.remaining)
        # A reference that has learned the event, or a repetition of it, explains it as well as the excerpt does.
        known = self.known_items[owners] * (causes > 0)
        if numbers := np.unique(known[known > 0]).tolist():
            evidence = self.reference.descriptor.pool(grown.assignments.share.reshape(known.shape))
            for number in sorted(numbers, key=lambda number: -evidence[known == number].max())[:_MOST_SEARCHES]:
                earlier = self.whole.grow(block, Exclusion.from_item(number))
                by_reference = np.where(known == number, self.whole.irregularity(earlier.remaining), by_reference)
        return suppressed_causes(causes, by_reference - by_excerpts, self.channels)

    def mask(self, blocks: Sequence[BlockRegions], shape: Sequence[int]) -> SuppressionMask:
        """Join what is `suppressed` in each block into the mask of a window of this shape."""
        causes = np.zeros(shape, np.int64)
        for block in blocks:
            assert block.excused is not None
            causes[block.area] = block.excused
        alike = [one for one in self.excerpts if one.place.shape == causes.shape[1:]]
        marks = [np.where(one.place, [one.peaks, one.speeds], 0) for one in alike]
        peaks, speeds = np.reshape(marks, (-1, 2, *shape[1:])).swapaxes(0, 1)
        places, level = self.places(shape[1:]), min(one.level for one in self.excerpts)
        traits = np.where(places[:, None], self.traits[..., None, None], 0).max(axis=0)
        channels, anywhere = [one.name for one in self.channels], np.asarray(places.any(axis=0))
        return SuppressionMask(causes, channels, anywhere, peaks, speeds, traits, level)
