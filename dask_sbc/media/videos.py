"""Videos through PyAV: what they hold, and exact reading of any stretch."""

from bisect import bisect_right
from collections.abc import Container, Iterator
from functools import partial
from itertools import dropwhile
from typing import Any

import numpy as np
from av.video.reformatter import VideoReformatter

from dask_sbc.errors import SbcError
from dask_sbc.media.containers import Part, frames_of, is_raw, nominal_rate, open_video, packets
from dask_sbc.media.orientation import Orientation
from dask_sbc.media.pixels import range_doubt, to_rgb
from dask_sbc.media.source import Probe, Source, check_limits
from dask_sbc.media.start_times import video_start
from dask_sbc.media.video_index import BY_TIME, REORDERING, index_video

_LEADS = (0, 64, 1024)
"""How many frames before a key frame to start. With intra refresh, a decoder shows nothing for a while after one."""
_SPARING = ("h264",)  # others may use a frame that they mark as no reference, as HEVC does across temporal layers
_PLANAR = ("yuv420p", "yuvj420p")


def probe(source: Source) -> Probe:
    with open_video(source.url) as (container, stream):
        has_clock, states_rate = not is_raw(container), bool(stream.codec_context.framerate)
        start_time = video_start(container.metadata)
        first = next(frames_of(stream, packets(container, stream)), None)
        if first is None:
            raise SbcError(f"{source.url}: holds no frames")
        size = _orientation(first).size((first.height, round(first.width * (stream.sample_aspect_ratio or 1))))
        check_limits(source.url, size, 1)
        is_unranged = _is_deep(first) and source.hints.value_range is None
        doubt = range_doubt(first.to_ndarray(format="rgb48le")) if is_unranged else None
    index = index_video(source.url, None if has_clock else source.hints.fps)
    check_limits(source.url, size, len(index.marks))
    if not (has_clock or states_rate or source.hints.fps):
        rate = 1 / (index.times[-1] - index.times[-2])
        doubt = f"has no clock, and is read at {rate:.4g} frames/s; give the true rate with --source-fps"
    return Probe(size, True, index.times, index.marks, doubt, loss=index.loss, start_time=start_time)


def read(source: Source, marks: np.ndarray, size: tuple[int, int], in_planes: bool = False) -> Iterator[np.ndarray]:
    """With `in_planes`, large frames are reduced before they are converted.

    That is faster. It halves the resolution of colour, which video uses only at half the working size.
    """
    reducer, scaler, orientation = VideoReformatter(), VideoReformatter(), None
    for part in np.split(marks, np.flatnonzero(np.diff(marks[:, 2])) + 1):
        for frame in _marked_frames(source.url, part):
            orientation = orientation or _orientation(frame)
            height, width = orientation.size(size)
            if in_planes and frame.format.name in _PLANAR and frame.width >= 2 * width:
                frame = reducer.reformat(frame, width, height, interpolation="AREA", threads=1)
            yield orientation.apply(_rgb(frame, (height, width), scaler, source))


def _marked_frames(url: str, marks: np.ndarray) -> Iterator[Any]:
    """One frame for each mark of a part. One that does not come is served by the next that does."""
    stamps, (_, key_stamp, offset, pid), done = marks[:, 0].tolist(), marks[0].tolist(), 0
    places = {stamp: place for place, stamp in enumerate(stamps)}
    for lead in _LEADS:
        with open_video(url, Part(max(offset, 0), pid)) as (container, stream):
            decode = partial(_decode_from_time, wanted=places) if offset == BY_TIME else _decode_from_packet
            for frame in decode(container, stream, key_stamp, lead):
                # A packet may show no frame of its own, such as a second field.
                due = bisect_right(stamps, frame.pts) if offset == BY_TIME else places.get(frame.pts, -1) + 1
                yield from [frame] * (due - done)
                if (done := max(done, due)) == len(stamps):
                    return
        if done:
            break
    raise SbcError(f"{url}: ends before its last frame; it is cut short or damaged")


def _orientation(frame: Any) -> Orientation:
    """`frame.rotation` would take a mirror image for a half turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return Orientation() if matrix is None else Orientation.of_matrix(np.frombuffer(bytes(matrix), np.int32))


def _is_deep(frame: Any) -> bool:
    """Scientific cameras store raw counts in 16 bits. Video of 10 or 12 bits fills its range, and 8 bits serve it."""
    return bool(frame.format.components[0].bits == 16)


def _rgb(frame: Any, size: tuple[int, int], scaler: VideoReformatter, source: Source) -> np.ndarray:
    method, layout = "AREA" if size[1] < frame.width else "BILINEAR", "rgb48le" if _is_deep(frame) else "rgb24"
    padded = scaler.reformat(frame, size[1], size[0], layout, interpolation=method, threads=1).to_ndarray()
    rgb = np.ascontiguousarray(padded)  # or each kernel would make its own copy
    return to_rgb(rgb, source.hints.value_range, source.url) if _is_deep(frame) else rgb


def _decode_from_time(container: Any, stream: Any, key_stamp: int, lead: int, wanted: Container[int]) -> Iterator[Any]:
    """The frames from a key frame on, or none if it takes a longer `lead` to show that frame.

    Frames whose stamps are not `wanted` are passed over, if no other frame is predicted from them.
    """

    def sparing() -> Iterator[Any]:
        for packet in packets(container, stream):
            is_spare = can_spare and packet.pts is not None and packet.pts not in wanted and not packet.is_keyframe
            stream.codec_context.skip_frame = "NONREF" if is_spare else "DEFAULT"
            yield packet

    can_spare = stream.codec_context.name in _SPARING
    container.seek(key_stamp - round(lead / nominal_rate(stream) / stream.time_base), stream=stream)
    frames = (f for f in frames_of(stream, sparing()) if f.pts is not None and f.pts >= key_stamp)
    first = next(frames, None)
    if first is not None and (first.pts == key_stamp or lead == _LEADS[-1]):
        yield first
        yield from frames


def _decode_from_packet(container: Any, stream: Any, key_stamp: int, lead: int) -> Iterator[Any]:
    """The same, where packets are counted. Those before the key frame are read but not decoded."""

    def numbered() -> Iterator[Any]:
        for number, packet in enumerate(packets(container, stream)):
            packet.pts = packet.dts = number
            yield packet

    def is_early(packet: Any) -> bool:
        return not packet.is_keyframe or (packet.pts < key_stamp - lead and lead != _LEADS[-1])

    frames = frames_of(stream, dropwhile(is_early, numbered()))
    for frame in frames:
        if frame.pts == key_stamp:
            yield frame
            yield from frames
        elif frame.pts is not None and frame.pts > key_stamp + REORDERING and lead != _LEADS[-1]:
            return
