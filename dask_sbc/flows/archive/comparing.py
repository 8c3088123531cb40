"""Reading two copies from their files, to see whether they differ in what their thumbnails do not show."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from dask_sbc.cluster.runner import ItemPlan, Job, Subtask
from dask_sbc.cluster.tasks import each
from dask_sbc.errors import attempt
from dask_sbc.flows.archive.copies import span_columns
from dask_sbc.flows.archive.thumbnails import BACKGROUND
from dask_sbc.flows.frames import FrameReader
from dask_sbc.media.sound import count_tracks, read_track
from dask_sbc.retrieval.copies.differences import (
    LOUDNESS_RATE,
    differ_in_colour,
    differ_in_detail,
    differ_in_sound,
    is_audible,
    loudness_of,
)
from dask_sbc.retrieval.copies.groups import Overlap
from dask_sbc.retrieval.copies.spans import CopiedSpan
from dask_sbc.store.records import Item

_FRAMES = 12
_SAMPLE_RATE = 8000  # every codec keeps the sound below half of this
_END_VALUES = LOUDNESS_RATE // 4  # left out at each end of a span, where encoders pad and fade
_SLACK_VALUES = LOUDNESS_RATE  # by which the sound may lie earlier or later than the picture


def with_alterations(job: Job, overlaps: Sequence[Overlap], items: Mapping[str, Item]) -> list[Overlap]:
    """Mark the duplicates whose files differ as altered, so that neither is said to replace the other."""
    pairs = {frozenset(one[:2]): one for one in overlaps if (one.is_whole or one.trimmed) and not one.span.is_altered}
    tasks = defaultdict[str, list[Subtask]](list)
    for item, other, _, _, span in pairs.values():
        if items[item].digest != items[other].digest:
            tasks[item].append(Subtask((items[item], items[other], span)))
    plans = [ItemPlan(items[name].source, name, own) for name, own in tasks.items()]
    altered = {pair for _, found in job.map("Comparing", each("measure", _pair_if_altered), plans) for pair in found}
    return [
        one._replace(span=one.span._replace(is_altered=True)) if frozenset(one[:2]) in altered else one
        for one in overlaps
    ]


def _pair_if_altered(task: tuple[Item, Item, CopiedSpan]) -> frozenset[str] | None:
    """The names of the two items if they differ. What cannot be read counts as a difference."""
    return frozenset(item.name for item in task[:2]) if attempt(_differ, *task) else None


def _differ(item: Item, other: Item, span: CopiedSpan) -> bool:
    frames = [_mean_frame(item, span.start, span.end), _mean_frame(other, span.source_start, span.source_end)]
    boxes = [span.query_box, span.box]
    if differ_in_colour(frames, boxes) or (span.is_still and differ_in_detail(frames, boxes)):
        return True
    return _sounds_differ(item, other, span)


def _sounds_differ(item: Item, other: Item, span: CopiedSpan) -> bool:
    start, end, other_start = (round(LOUDNESS_RATE * time) for time in span_columns(span, item, other)[0][:3])
    length = max(1, end - start - 2 * _END_VALUES)
    part, around = (start + _END_VALUES, length), (other_start - _SLACK_VALUES, end - start + 2 * _SLACK_VALUES)
    sounds = _loudness(item), _loudness(other)
    ends = (round(LOUDNESS_RATE * one.seconds) + _SLACK_VALUES for one in (item, other))
    if any(is_audible(track[end:]) for tracks, end in zip(sounds, ends, strict=True) for track in tracks):
        return True  # sound that outlasts its picture lies in no span
    pairs = zip(*sounds, strict=False)  # `Member.features` tells of any further tracks
    return any(differ_in_sound(_cut(ours, *part), _cut(theirs, *around)) for ours, theirs in pairs)


def _mean_frame(item: Item, start: float, end: float) -> np.ndarray:
    """The mean of some frames between these footage seconds. In one alone, a slight delay would move things."""
    reader = FrameReader(item, background=BACKGROUND)
    times = np.linspace(start, end, _FRAMES + 2)[1:-1]
    numbers = np.unique(np.rint(np.interp(times, reader.timeline.footage[: item.frames], range(item.frames))))
    total = sum(frame.astype(np.uint16) for frame in reader.source_frames(numbers.astype(np.intp)))
    return np.asarray(total // len(numbers), np.uint8)


def _cut(loudness: np.ndarray, start: int, length: int) -> np.ndarray:
    """Before and after a track there is silence."""
    return np.pad(loudness, [(max(0, -start), max(0, start + length - len(loudness))), (0, 0)])[max(0, start) :][
        :length
    ]


def _loudness(item: Item) -> list[np.ndarray]:
    """The `loudness_of` each sound track, (n, 2), LOUDNESS_RATE times a second."""
    url, length = item.source.url, _SAMPLE_RATE // LOUDNESS_RATE
    count = count_tracks(url) if item.source.kind == "video" else 0
    tracks = (read_track(url, number, _SAMPLE_RATE, length) for number in range(count))
    return [np.reshape(list(map(loudness_of, pieces)), (-1, 2)) for pieces in tracks]
