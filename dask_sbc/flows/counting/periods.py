"""Periods: the few minutes of an item that share one background."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.cluster.jobs import each, map_items
from dask_sbc.cluster.run import Run
from dask_sbc.counting.background import background_of, has_moved, is_other_view
from dask_sbc.counting.foreground import Background
from dask_sbc.engine.ignoring import has_other_aspect
from dask_sbc.engine.sources import Fail, FrameSelection, ProbedSource
from dask_sbc.errors import SbcError, attempt
from dask_sbc.media.pixels import to_bytes
from dask_sbc.media.source import Source
from dask_sbc.media.timeline import frame_rate
from dask_sbc.store.counts import work_folder
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of

logger = logging.getLogger(__name__)
ASSUMED_FPS = 25.0
_WORKING_FPS = 12.5
_SECONDS, _FEWEST_FRAMES, _MOST_FRAMES = 300, 200, 4000  # of those that are looked at
_BACKGROUND_FRAMES, _MIN_FRAMES = 41, 8


class Footage(NamedTuple):
    """A source, the working `size`, and the `stride` between the frames that are looked at."""

    probed: ProbedSource
    size: tuple[int, int]
    stride: int
    periods: list["Period"]


class Period(NamedTuple):
    """Some source `frames`, whose background is the file `file`."""

    file: Folder
    frames: range

    def background(self) -> Background | None:
        """None if the camera moved."""
        picture, tolerance, moved = self.file.read_tables("", "picture", "tolerance", "moved")
        return None if moved else Background(picture, tolerance)


def scene_key(source: Source, size: tuple[int, int]) -> str:
    return key_of("scene", source.name, source.url, source.revision, source.hints, size)


def selections(footage: Footage, frames: Iterable[int]) -> list[FrameSelection]:
    return FrameSelection.apart(footage.probed, np.array(frames), footage.size)


def spread_over(frames: range, most: int) -> list[int]:
    return [frames[place] for place in np.linspace(0, len(frames) - 1, min(most, len(frames))).round().astype(int)]


def read(chosen: Iterable[FrameSelection]) -> Iterator[np.ndarray]:
    return (to_bytes(frame) for selection in chosen for frame in selection.read())


def is_footage(probed: ProbedSource, fail: Fail) -> bool:
    source = probed.source
    if probed.probe.frames >= _MIN_FRAMES:
        return True
    advice = "; read folders of frames with --frames" if source.kind == "image" else ""
    fail(source, SbcError(f"{source.url}: has too few frames to show a background{advice}"))
    return False


def with_backgrounds(
    run: Run, folder: Folder, sources: Iterable[ProbedSource], size: tuple[int, int], fail: Fail
) -> list[Footage]:
    """Find the backgrounds that no earlier run has, and return the sources that are of a fixed camera."""
    usable = {}
    for probed in sources:
        if has_other_aspect(probed.probe.size, size):
            theirs, ours = ("{1}x{0}".format(*one) for one in (probed.probe.size, size))
            cause = f"is {theirs}, and the camera's model is for the aspect of {ours}; give each camera its own output"
            fail(probed.source, SbcError(f"{probed.source.url}: {cause}"))
        else:
            usable[probed.source.name] = _footage(folder, probed, size)

    def drop(name: str, error: SbcError) -> None:
        if footage := usable.pop(name, None):
            fail(footage.probed.source, error)

    def jobs() -> Iterator[tuple[Period, list[FrameSelection]]]:
        for footage in list(usable.values()):
            for period in footage.periods:
                yield period, selections(footage, spread_over(period.frames, _BACKGROUND_FRAMES))

    moved = Counter[str]()
    run.begin("Finding backgrounds", sum(len(footage.periods) for footage in usable.values()))
    for (_, chosen), has in map_items(
        run.client,
        each("background", _find_background),
        jobs(),
        blame=lambda job: job[1][0].source.url,
        on_error=lambda job, error: drop(job[1][0].source.name, error),
    ):
        moved[chosen[0].source.name] += has
        run.advance()
    for name, footage in list(usable.items()):
        if 2 * moved[name] > len(footage.periods):
            url = footage.probed.source.url
            drop(name, SbcError(f"{url}: the camera moves or the view changes; counting needs a fixed camera"))
    return [usable[name] for name in sorted(usable)]


def shows_other_view(footage: Footage, view: np.ndarray) -> bool:
    """Whether each of a few of its backgrounds is unlike this picture."""
    some = (footage.periods[place].background() for place in spread_over(range(len(footage.periods)), 4))
    return all(is_other_view(background.picture, view) for background in some if background)


def _footage(folder: Folder, probed: ProbedSource, size: tuple[int, int]) -> Footage:
    if probed.probe.times is None:
        logger.warning("without a clock, seconds are reckoned at %g frames/s; give --source-fps", ASSUMED_FPS)
    frames, rate = probed.probe.frames, frame_rate(probed.times(ASSUMED_FPS))
    stride = 1 if probed.probe.times is None else max(1, round(rate / _WORKING_FPS))
    looked_at = range(0, frames, stride)
    count = max(1, round(len(looked_at) / np.clip(_SECONDS * rate / stride, _FEWEST_FRAMES, _MOST_FRAMES)))
    edges = [stride * (len(looked_at) * number // count) for number in range(count)] + [frames]
    scene = work_folder(folder, scene_key(probed.source, size))
    periods = [Period(scene / f"{n}.npz", range(edges[n], edges[n + 1])) for n in range(count)]
    return Footage(probed, size, stride, periods)


def _find_background(job: tuple[Period, Sequence[FrameSelection]]) -> bool | SbcError:
    """Write a period's background, and return whether the camera moved."""
    period, chosen = job
    if not period.file.exists():
        frames = attempt(list[np.ndarray], read(chosen))
        if isinstance(frames, SbcError):
            return frames
        background = background_of(frames)
        period.file.write_tables("", background._asdict() | {"moved": np.array(has_moved(frames, background))})
    return period.background() is None
