"""Videos through PyAV: an index of their frames, and exact reading of any stretch.

A frame's mark is (its stamp, the stamp of the key frame that decoding must start from). In MP4 and Matroska,
where seeking is exact, the stamp is the timestamp. Elsewhere it is the number of the frame's packet, and the
packets before the key frame are read but not decoded.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from dask_sbc.errors import SbcError, blaming
from dask_sbc.media.orientation import Orientation
from dask_sbc.media.pixels import range_doubt, to_rgb
from dask_sbc.media.source import MAX_FRAMES, MAX_PIXELS, Probe, Source, check_limits, filesystem, is_local

# No playlist or concat format is listed, so a file cannot make FFmpeg open another.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,h264,hevc,m4v,mpegvideo,yuv4mpegpipe,ivf,nut,dv,dhav,mjpeg"
_OPTIONS = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
# Before PyAV 19, a title that is not UTF-8 is an error unless this is asked for.
_LENIENT: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
_SEEKABLE = ("mov", "matroska")
_READ_AHEAD = 2**22  # s3fs would fetch 50 MB at every seek
_FALLBACK_FPS = 25
_SLACK_SECONDS = 0.25
_LEADS = (0, 64, 1024)
"""How many frames before a key frame to start. With intra refresh, a decoder shows nothing for a while after one."""
_REORDERING = 32  # packets by which a frame can be stored out of its turn


class _Index(NamedTuple):
    """The frames in the order shown, and the time at which the file's last packet of any stream ends."""

    seconds: np.ndarray
    stamps: np.ndarray
    is_key: np.ndarray
    end: float


@contextmanager
def _open(url: str) -> Iterator[tuple[Any, Any]]:
    fs, path = filesystem(url)
    with blaming(url, "be decoded", av.FFmpegError, OSError), ExitStack() as stack:
        file = f"file:{path}" if is_local(url) else stack.enter_context(fs.open(path, "rb", block_size=_READ_AHEAD))
        try:
            container = stack.enter_context(av.open(file, "r", container_options=_OPTIONS, **_LENIENT))
        except (av.error.InvalidDataError, av.error.ArgumentError, av.error.EOFError):
            raise SbcError(f"{url}: is not a video, or is damaged or cut short") from None
        streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
        if not streams or streams[0].codec_context is None:
            raise SbcError(f"{url}: holds no video that can be decoded")
        decoder = streams[0].codec_context
        check_limits(url, (decoder.height, decoder.width), 1)
        decoder.thread_count = 1  # threads hide decoding errors, and Dask already fills the cores
        decoder.options = {"max_pixels": str(MAX_PIXELS)}
        yield container, streams[0]


def _is_seekable(container: Any) -> bool:
    return bool(container.format.name.startswith(_SEEKABLE))


def probe(source: Source) -> Probe:
    with _open(source.url) as (container, stream):
        first = next(container.decode(stream), None)
        if first is None:
            raise SbcError(f"{source.url}: holds no frames")
        size = _orientation(first).size((first.height, round(first.width * (stream.sample_aspect_ratio or 1))))
        check_limits(source.url, size, 1)
        is_unranged = _is_deep(first) and source.hints.value_range is None
        doubt = range_doubt(first.to_ndarray(format="rgb48le")) if is_unranged else None
    with _open(source.url) as (container, stream):
        index = (_index_by_timestamp if _is_seekable(container) else _index_by_decoding)(container, stream, source.url)
        check_limits(source.url, size, len(index.stamps))
        period = 1 / float(stream.guessed_rate or stream.average_rate or _FALLBACK_FPS)
        steps = np.diff(index.seconds)
        usual = float(np.median(steps[steps > 0])) if (steps > 0).any() else period
        _check_whole(container, stream, index.end, usual, source.url)
    # A clock that is missing, or runs backwards where recordings were joined, goes on at the usual pace.
    times = np.append(0, np.cumsum(np.append(np.where(steps > 0, steps, usual), usual)))
    entry = np.maximum.accumulate(np.where(index.is_key, np.arange(len(index.stamps)), 0))
    return Probe(size, True, times.round(9), np.column_stack([index.stamps, index.stamps[entry]]), doubt)


def read(source: Source, marks: np.ndarray, size: tuple[int, int]) -> Iterator[np.ndarray]:
    scaler, stamps, done = VideoReformatter(), marks[:, 0].tolist(), 0
    orientation = None
    for lead in _LEADS:
        with _open(source.url) as (container, stream):
            seekable = _is_seekable(container)
            decode = _decode_from_time if seekable else _decode_from_packet
            for frame in decode(container, stream, int(marks[0, 1]), lead):
                # A packet that shows no frame of its own, such as a second field, is served by the next frame.
                while frame.pts == stamps[done] or (seekable and frame.pts > stamps[done]):
                    orientation = orientation or _orientation(frame)
                    yield orientation.apply(_rgb(frame, orientation.size(size), scaler, source))
                    done += 1
                    if done == len(stamps):
                        return
        if done:
            break
    raise SbcError(f"{source.url}: ends before its last frame; it is cut short or damaged")


def _orientation(frame: Any) -> Orientation:
    """`frame.rotation` would take a mirror image for a half turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return Orientation() if matrix is None else Orientation.of_matrix(np.frombuffer(bytes(matrix), np.int32))


def _is_deep(frame: Any) -> bool:
    """Scientific cameras store raw counts in 16 bits. Video of 10 or 12 bits fills its range, and 8 bits serve it."""
    return bool(frame.format.components[0].bits == 16)


def _rgb(frame: Any, size: tuple[int, int], scaler: VideoReformatter, source: Source) -> np.ndarray:
    method, layout = "AREA" if size[1] < frame.width else "BILINEAR", "rgb48le" if _is_deep(frame) else "rgb24"
    rgb = scaler.reformat(frame, size[1], size[0], layout, interpolation=method, threads=1).to_ndarray()
    return to_rgb(rgb, source.hints.value_range, source.url) if _is_deep(frame) else rgb


def _packets(container: Any, stream: Any, url: str, ends: list[float]) -> Iterator[Any]:
    """The video's packets. `ends[0]` follows the latest end of a packet, sound included."""
    for number, packet in enumerate(container.demux()):
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is not None:
            ends[0] = max(ends[0], (stamp + (packet.duration or 0)) * float(packet.time_base))
        if packet.stream.index == stream.index and packet.size:
            if packet.is_corrupt and container.format.name != "mpegts":  # there it marks a mere gap in a counter
                raise SbcError(f"{url}: is cut short or damaged at {ends[0]:.1f} s")
            if number > 10 * MAX_FRAMES:
                raise SbcError(f"{url}: is past the limit of {MAX_FRAMES:,} frames; split it")
            yield packet


def _index_by_timestamp(container: Any, stream: Any, url: str) -> _Index:
    ends = [0.0]
    packets = (
        (p.pts, p.is_keyframe, p.is_discard) for p in _packets(container, stream, url, ends) if p.pts is not None
    )
    table = np.fromiter(packets, [("stamp", np.int64), ("is_key", np.bool_), ("hidden", np.bool_)])
    table = table[np.argsort(table["stamp"], kind="stable")]
    table = table[np.argmax(table["is_key"]) :] if len(table) else table
    table = table[~table["hidden"]]
    return _Index(table["stamp"] * float(stream.time_base), table["stamp"], table["is_key"], ends[0])


def _index_by_decoding(container: Any, stream: Any, url: str) -> _Index:
    ends = [0.0]
    seconds, keys = [], []
    shown: list[tuple[int, bool]] = []
    # AVI has no presentation times: its frames are shown at the times at which its packets are stored.
    in_stored_order = container.format.name == "avi"
    for number, packet in enumerate(_packets(container, stream, url, ends)):
        stamp = packet.dts if in_stored_order or packet.pts is None else packet.pts
        seconds.append(np.nan if stamp is None else stamp * float(stream.time_base))
        keys.append(packet.is_keyframe)
        packet.pts = packet.dts = number
        if shown or any(keys):
            shown += [(frame.pts, frame.is_corrupt) for frame in stream.decode(packet)]
    shown += [(frame.pts, frame.is_corrupt) for frame in stream.decode(None)]
    if shown and max(shown)[1]:  # a stream has no header to promise its length
        raise SbcError(f"{url}: is cut short: its last frame, at {ends[0]:.2f} s, is incomplete")
    stamps = np.array([stamp for stamp, _ in shown], np.int64)
    return _Index(
        np.array(seconds)[np.sort(stamps) if in_stored_order else stamps], stamps, np.array(keys)[stamps], ends[0]
    )


def _check_whole(container: Any, stream: Any, end: float, period: float, url: str) -> None:
    """Most cut-off files decode without an error, so compare what was found with what the header promises."""
    if container.format.name == "avi":
        promised, slack = stream.frames * float(stream.time_base), 1.5 * period
    elif container.format.name.startswith("mov"):
        entries = stream.index_entries
        if len(entries) and (last := entries[len(entries) - 1]).pos + last.size > container.size > 0:
            raise SbcError(f"{url}: is cut short: its header lists frames that lie past its end")
        promised, slack = float((stream.duration or 0) * stream.time_base), max(_SLACK_SECONDS, 3 * period)
    elif container.format.name.startswith(("matroska", "flv")):
        promised, slack = (container.duration or 0) / av.time_base, max(_SLACK_SECONDS, 3 * period)
    else:
        return
    if end < promised - slack:
        raise SbcError(f"{url}: is cut short: it ends at {end:.2f} s, and its header promises {promised:.2f} s")


def _decode_from_time(container: Any, stream: Any, key_stamp: int, lead: int) -> Iterator[Any]:
    """The frames from a key frame on, or none if it takes a longer `lead` to show that frame."""
    rate = stream.guessed_rate or stream.average_rate or _FALLBACK_FPS
    container.seek(key_stamp - round(lead / rate / stream.time_base), stream=stream)
    frames = (frame for frame in container.decode(stream) if frame.pts is not None and frame.pts >= key_stamp)
    first = next(frames, None)
    if first is not None and (first.pts == key_stamp or lead == _LEADS[-1]):
        yield first
        yield from frames


def _decode_from_packet(container: Any, stream: Any, key_stamp: int, lead: int) -> Iterator[Any]:
    """The frames from a key frame on, or none if it takes a longer `lead` to show that frame."""

    def decoded() -> Iterator[Any]:
        numbered = enumerate(packet for packet in container.demux(stream) if packet.size)
        started = False
        for number, packet in numbered:
            if started := started or number >= key_stamp or (number >= key_stamp - lead and packet.is_keyframe):
                packet.pts = packet.dts = number
                yield from stream.decode(packet)
        yield from stream.decode(None)

    frames = decoded()
    for frame in frames:
        if frame.pts == key_stamp:
            yield frame
            yield from frames
        elif frame.pts > key_stamp + _REORDERING:
            return
