"""Opening a video with FFmpeg, demuxing and decoding it in spite of damage, and detecting truncation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import av

from dask_sbc.errors import SbcError, blaming
from dask_sbc.media.source import MAX_PIXELS, check_limits, filesystem, is_local

# No playlist or concat format is listed, so a file cannot make FFmpeg open another.
_CONTAINERS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,h264,hevc,m4v,mpegvideo,yuv4mpegpipe,ivf,nut,dv,dhav,obu,"
    "mjpeg,mpjpeg,jpeg_pipe"
)
_OPTIONS = {
    "format_whitelist": _CONTAINERS,
    "protocol_whitelist": "file",
    "correct_ts_overflow": "0",  # or a clock that is set back by a minute is taken to have wrapped, 26.5 hours on
}
# Before PyAV 19, a title that is not UTF-8 is an error unless this is asked for.
_LENIENT: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
_READ_AHEAD = 2**22  # s3fs would fetch 50 MB at every seek
_UNRECOGNISED = (av.error.InvalidDataError, av.error.ArgumentError, av.error.EOFError)
_FALLBACK_FPS = 25
_TS_PACKET_BYTES = 188
_MJPEG_SUFFIXES = (".mjpeg", ".mjpg")


class StreamPart(NamedTuple):
    """The video stream `pid`, from `offset` bytes into a file on. Only a TS whose PID changes has several."""

    offset: int = 0
    pid: int = 0


class _NoVideo(SbcError):
    """The bytes hold no video stream."""


@contextmanager
def open_video(url: str, part: StreamPart | None = None) -> Iterator[tuple[Any, Any]]:
    """Yield a file's container and its first video stream, or the stream of a later `part`."""
    offset, pid = part or StreamPart()
    with blaming(url, "be decoded", av.FFmpegError, OSError), ExitStack() as stack:
        container = _container(stack, url, offset, None)
        # Cameras put all sorts of headers between their JPEGs. The raw demuxer skips those, and damage too.
        if container.format.name in ("mpjpeg", "jpeg_pipe") if container else url.lower().endswith(_MJPEG_SUFFIXES):
            container = _container(stack, url, offset, "mjpeg")
        if container is None:
            raise _NoVideo(f"{url}: is not a video, or is damaged or cut short")
        streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
        # A TS may announce a stream that it does not carry.
        stream = min(
            streams, key=lambda s: (pid and s.id != pid, not (s.codec_context and s.codec_context.width)), default=None
        )
        if stream is None or (decoder := stream.codec_context) is None or not decoder.width:
            raise _NoVideo(f"{url}: holds no video that can be decoded")
        check_limits(url, (decoder.height, decoder.width), 1)
        decoder.thread_count = 1  # threads hide decoding errors, and Dask already fills the cores
        decoder.options = {"max_pixels": str(MAX_PIXELS)}
        yield container, stream


def _container(stack: ExitStack, url: str, offset: int, format_name: str | None) -> Any:
    fs, path = filesystem(url)
    file = f"file:{path}" if is_local(url) else stack.enter_context(fs.open(path, "rb", block_size=_READ_AHEAD))
    options = _OPTIONS | {"skip_initial_bytes": str(offset)}
    with suppress(*_UNRECOGNISED):
        return stack.enter_context(av.open(file, "r", format_name, container_options=options, **_LENIENT))
    return None


def part_after(url: str, position: int) -> StreamPart | None:
    """The first video stream in a TS after the packet at the byte `position`."""
    offset = position + _TS_PACKET_BYTES
    with suppress(_NoVideo), open_video(url, StreamPart(offset)) as (container, _):
        streams = [s for s in container.streams.video if s.codec_context and s.codec_context.width]
        return next((StreamPart(offset, packet.stream.id) for packet in packets(container, *streams)), None)
    return None


def lacks_timestamps(container: Any) -> bool:
    """Whether the format is a raw stream, for which FFmpeg makes timestamps up."""
    return bool(container.format.flags & av.format.Flags.no_timestamps.value)


def nominal_rate(stream: Any) -> float:
    """Frames a second, as the header says or FFmpeg guesses."""
    return float(stream.guessed_rate or stream.average_rate or _FALLBACK_FPS)


def packets(container: Any, *streams: Any) -> Iterator[Any]:
    """Yield the non-empty packets of these streams, or of all."""
    with suppress(IndexError):  # PyAV raises it after the last packet, if a stream has appeared since it opened
        yield from (packet for packet in container.demux(*streams) if packet.size)


def decode(stream: Any, packet: Any) -> list[Any] | None:
    """Decode a packet into frames, or return None if it is damaged. A `packet` of None flushes the decoder."""
    try:
        return list(stream.decode(packet))
    except av.error.MemoryError:
        raise
    except av.FFmpegError:
        return None


def decode_packets(stream: Any, wanted: Iterator[Any]) -> Iterator[Any]:
    """Yield the frames of the packets, skipping damaged ones, and then flush the decoder."""
    for packet in wanted:
        yield from decode(stream, packet) or ()
    yield from decode(stream, None) or ()


_SLACK_SECONDS = 0.25
_UNKNOWN_SIZES = (0, 2**32 - 1)
_INDEX_ENTRY_BYTES = 16


def check_not_truncated(container: Any, stream: Any, end: float, period: float, url: str) -> None:
    """Raise if the packets `end` before the header's duration. Most truncated files decode without an error.

    `end` and a frame's `period` are in seconds.
    """
    name, slack = container.format.name, max(_SLACK_SECONDS, 3 * period)
    if name == "avi":
        promised, slack = stream.frames * float(stream.time_base), 1.5 * period
    elif name.startswith("mov"):
        entries = stream.index_entries
        if len(entries) and (last := entries[len(entries) - 1]).pos + last.size > container.size > 0:
            raise SbcError(f"{url}: is cut short: its header lists frames that lie past its end")
        promised = float((stream.duration or 0) * stream.time_base)
    elif name.startswith(("matroska", "flv")):
        promised = (container.duration or 0) / av.time_base
    else:
        return
    if end < promised - slack and not (name == "avi" and _avi_is_complete(url)):
        raise SbcError(f"{url}: is cut short: it ends at {end:.2f} s, and its header promises {promised:.2f} s")


def _avi_is_complete(url: str) -> bool:
    """Whether an AVI is as long as its RIFF chunks say. One that was written to a pipe states no length.

    Its frame count alone would mislead, since that includes empty frames which repeat the last picture.
    """
    fs, path = filesystem(url)
    size, end = fs.size(path), 0
    while (header := fs.cat_file(path, start=end, end=end + 8) if end < size else b"").startswith(b"RIFF"):
        if (length := int.from_bytes(header[4:], "little")) in _UNKNOWN_SIZES:
            return end == 0
        end += 8 + length
    # An interrupted download may have its full length, and end in zeros.
    return 0 < end <= size and any(fs.cat_file(path, start=end - _INDEX_ENTRY_BYTES, end=end))
