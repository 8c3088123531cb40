"""Probing videos with PyAV, and reading any selection of their frames exactly."""

from bisect import bisect_right
from collections.abc import Container, Iterator
from itertools import chain, dropwhile
from typing import Any

import numpy as np
from av import VideoFrame
from av.video.reformatter import VideoReformatter

from dask_sbc.errors import SbcError
from dask_sbc.imaging.resampling import shrink_rows
from dask_sbc.media.containers import StreamPart, decode_packets, lacks_timestamps, nominal_rate, open_video, packets
from dask_sbc.media.pixels import Orientation, range_warning, to_rgb
from dask_sbc.media.source import MAX_FRAMES, Probe, SeekTable, Source, check_limits
from dask_sbc.media.start_times import video_start
from dask_sbc.media.video_index import BY_TIME, MAX_REORDERING, index_video

_PREROLLS = (0, 64, 1024, MAX_FRAMES)
"""How many frames before a key frame to start, tried in turn. With intra refresh, the first frames are not output."""
_SKIPPABLE_CODECS = ("h264",)  # others may predict from a non-reference frame, as HEVC does across temporal layers
_AVI_HEADER_BYTES = 8  # before each packet
_PLANAR = ("yuv420p", "yuvj420p")


def probe(source: Source) -> Probe:
    with open_video(source.url) as (container, stream):
        has_clock, states_rate = not lacks_timestamps(container), bool(stream.codec_context.framerate)
        start_time = video_start(container.metadata)
        first = next(decode_packets(stream, packets(container, stream)), None)
        if first is None:
            raise SbcError(f"{source.url}: holds no frames")
        size = _orientation(first).size((first.height, round(first.width * (stream.sample_aspect_ratio or 1))))
        check_limits(source.url, size, 1)
        lacks_range = _is_deep(first) and source.hints.value_range is None
        warning = range_warning(first.to_ndarray(format="rgb48le")) if lacks_range else None
    times, marks, loss = index_video(source.url, None if has_clock else source.hints.fps)
    check_limits(source.url, size, len(marks))
    if not (has_clock or states_rate or source.hints.fps):
        rate = 1 / (times[-1] - times[-2])
        warning = f"has no clock, and is read at {rate:.4g} frames/s; give the true rate with --source-fps"
    return Probe(size, True, times, SeekTable(marks), warning, None, loss, start_time, lacks_range)


def read(source: Source, marks: np.ndarray, size: tuple[int, int], keys_only: bool = False) -> Iterator[np.ndarray]:
    """Yield the frames at these rows of `Probe.marks`, as RGB of this size.

    A frame of twice the size or more is shrunk in YUV 4:2:0. That is faster, and halves the resolution of colour.
    With `keys_only`, the decoder skips all but key frames.
    """
    reducer, scaler = VideoReformatter(), VideoReformatter()
    for part in np.split(marks, np.flatnonzero(np.diff(marks[:, 2])) + 1):
        orientation = None
        for frame in _marked_frames(source.url, part, keys_only):
            orientation = orientation or _orientation(frame)
            height, width = orientation.size(size)
            if frame.format.name in _PLANAR and frame.width >= 2 * width:
                frame = reducer.reformat(_with_height(frame, height), width, height, interpolation="AREA", threads=1)
            yield orientation.apply(_rgb(frame, (height, width), scaler, source))


def _with_height(frame: Any, height: int) -> Any:
    """Shrink only the height of a planar frame. FFmpeg would begin with the width, which takes three times as long."""
    flat: Any = VideoFrame(frame.width, height, frame.format.name)
    flat.colorspace, flat.color_range = frame.colorspace, frame.color_range
    for planes in zip(frame.planes, flat.planes, strict=True):
        shrink_rows(*(np.frombuffer(plane, np.uint8).reshape(plane.height, -1) for plane in planes))
    return flat


def _marked_frames(url: str, marks: np.ndarray, keys_only: bool) -> Iterator[Any]:
    """Yield one frame for each mark of a part. A frame that the decoder does not output is replaced by the next."""
    stamps, key_stamp, part, done = marks[:, 0].tolist(), int(marks[0, 1]), StreamPart(*marks[0, 2:5].tolist()), 0
    places = {stamp: place for place, stamp in enumerate(stamps)}
    for preroll in _PREROLLS:
        with open_video(url, part) as (container, stream):
            stream.codec_context.skip_frame = "NONKEY" if keys_only else "DEFAULT"
            if part.pid == BY_TIME:
                frames = _decode_from_time(container, stream, key_stamp, preroll, wanted=places)
            else:
                frames = _decode_from_packet(container, stream, key_stamp, preroll, position=int(marks[0, 5]))
            for frame in frames:
                # A packet may show no frame of its own, such as a second field.
                due = bisect_right(stamps, frame.pts) if part.pid == BY_TIME else places.get(frame.pts, -1) + 1
                yield from [frame] * (due - done)
                if (done := max(done, due)) == len(stamps):
                    return
        if done:
            break
    raise SbcError(f"{url}: ends before its last frame; it is cut short or damaged")


def _orientation(frame: Any) -> Orientation:
    """Read the display matrix. `frame.rotation` would take a mirror image for a half turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return Orientation() if matrix is None else Orientation.of_matrix(np.frombuffer(bytes(matrix), np.int32))


def _is_deep(frame: Any) -> bool:
    """Whether to read 16 bits, as scientific cameras need. Video of 10 or 12 bits fills its range, so 8 will do."""
    return frame.format.name not in _PLANAR and frame.format.components[0].bits == 16  # the components are slow to get


def _rgb(frame: Any, size: tuple[int, int], scaler: VideoReformatter, source: Source) -> np.ndarray:
    is_deep = _is_deep(frame)
    method, layout = "AREA" if size[1] < frame.width else "BILINEAR", "rgb48le" if is_deep else "rgb24"
    padded = scaler.reformat(frame, size[1], size[0], layout, interpolation=method, threads=1).to_ndarray()
    rgb = np.ascontiguousarray(padded)  # or each kernel would make its own copy
    return to_rgb(rgb, source.hints.value_range, source.url) if is_deep else rgb


def _decode_from_time(
    container: Any, stream: Any, key_stamp: int, preroll: int, wanted: Container[int]
) -> Iterator[Any]:
    """Seek by timestamp and yield the frames from a key frame on, or none if that needs a longer `preroll`.

    Non-reference frames whose stamps are not `wanted` are skipped.
    """

    def skipping() -> Iterator[Any]:
        for packet in packets(container, stream):
            is_unneeded = packet.pts is not None and packet.pts not in wanted and not packet.is_keyframe
            stream.codec_context.skip_frame = "NONREF" if is_unneeded else "DEFAULT"
            yield packet

    can_skip = stream.codec_context.name in _SKIPPABLE_CODECS and stream.codec_context.skip_frame == "DEFAULT"
    upcoming = skipping() if can_skip else packets(container, stream)
    container.seek(key_stamp - round(preroll / nominal_rate(stream) / stream.time_base), stream=stream)
    frames = (f for f in decode_packets(stream, upcoming) if f.pts is not None and f.pts >= key_stamp)
    first = next(frames, None)
    if first is not None and (first.pts == key_stamp or preroll >= _PREROLLS[-2]):
        yield first
        yield from frames


def _decode_from_packet(container: Any, stream: Any, key_stamp: int, preroll: int, position: int) -> Iterator[Any]:
    """Like `_decode_from_time`, but by counting packets: from the key frame at the byte `position`, if known."""
    upcoming, first = packets(container, stream), 0
    if 2 * preroll < key_stamp and position:
        earlier = 2 * preroll * position // key_stamp  # the bytes of twice as many packets, on average
        header = _AVI_HEADER_BYTES * (container.format.name == "avi")
        container.seek(position - earlier - header, unsupported_byte_offset=True)
        read = []
        for packet in upcoming:
            read.append(packet)
            if (packet.pos or 0) >= position:
                break
        if not read or read[-1].pos != position or not read[-1].is_keyframe:
            return
        upcoming, first = chain(read, upcoming), key_stamp + 1 - len(read)

    def numbered() -> Iterator[Any]:
        for number, packet in enumerate(upcoming, first):
            packet.pts = packet.dts = number
            yield packet

    def is_early(packet: Any) -> bool:
        return not packet.is_keyframe or (packet.pts < key_stamp - preroll and preroll != _PREROLLS[-1])

    frames = decode_packets(stream, dropwhile(is_early, numbered()))
    for frame in frames:
        if frame.pts == key_stamp:
            yield frame
            yield from frames
        elif frame.pts is not None and frame.pts > key_stamp + MAX_REORDERING and preroll != _PREROLLS[-1]:
            return
