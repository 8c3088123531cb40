"""Opening a video with FFmpeg, demuxing and decoding it in spite of damage, and detecting truncation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from typing import IO, Any, NamedTuple

import av

from dask_sbc.errors import SbcError, blaming
from dask_sbc.media.images import HEIF_BRANDS
from dask_sbc.media.source import MAX_PIXELS, check_limits, filesystem, is_local, local_path, open_file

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
    """The video stream `pid`, from the byte `offset` of a file to the byte `stop`, or to its end if that is 0.

    A TS whose PID changes has several parts, and so have files that were joined byte by byte.
    """

    offset: int = 0
    pid: int = 0
    stop: int = 0


class _FileSlice:
    """The bytes of a part, as a file of their own. An MP4 addresses its frames from its own first byte."""

    def __init__(self, file: IO[bytes], part: StreamPart) -> None:
        self._file, self._start, self._stop = file, part.offset, part.stop
        file.seek(part.offset)

    def read(self, size: int) -> bytes:
        return self._file.read(max(0, min(size, self._stop - self._file.tell())))

    def seek(self, position: int, whence: int = 0) -> int:
        return self._file.seek(position + (self._start, self._file.tell(), self._stop)[whence]) - self._start

    def tell(self) -> int:
        return self._file.tell() - self._start


class _NoVideo(SbcError):
    """The bytes hold no video stream."""


@contextmanager
def open_video(url: str, part: StreamPart | None = None) -> Iterator[tuple[Any, Any]]:
    """Yield a file's container and its first video stream, or the stream of a later `part`."""
    part = part or StreamPart()
    with blaming(url, "be decoded", av.FFmpegError, OSError), ExitStack() as stack:
        container = _container(stack, url, part, None)
        # Cameras put all sorts of headers between their JPEGs. The raw demuxer skips those, and damage too.
        if container.format.name in ("mpjpeg", "jpeg_pipe") if container else url.lower().endswith(_MJPEG_SUFFIXES):
            container = _container(stack, url, part, "mjpeg")
        if container is None:
            raise _NoVideo(f"{url}: is not a video, or is damaged or cut short")
        if container.metadata.get("major_brand") in HEIF_BRANDS:  # FFmpeg would give its first tile
            raise SbcError(f"{url}: is a HEIC picture, not a video; give it the suffix .heic")
        streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
        # A TS may announce a stream that it does not carry.
        stream = min(
            streams,
            key=lambda s: (part.pid > 0 and s.id != part.pid, not (s.codec_context and s.codec_context.width)),
            default=None,
        )
        if stream is None or (decoder := stream.codec_context) is None or not decoder.width:
            raise _NoVideo(f"{url}: holds no video that can be decoded")
        check_limits(url, (decoder.height, decoder.width), 1)
        decoder.thread_count = 1  # threads hide decoding errors, and Dask already fills the cores
        decoder.options = {"max_pixels": str(MAX_PIXELS)}
        yield container, stream


def _container(stack: ExitStack, url: str, part: StreamPart, format_name: str | None) -> Any:
    file: Any = f"file:{local_path(url)}"
    if part.stop or not is_local(url):
        file = stack.enter_context(open_file(url, block_size=_READ_AHEAD))
    if part.stop:
        file = _FileSlice(file, part)
    options = _OPTIONS | {"skip_initial_bytes": str(0 if part.stop else part.offset)}
    with suppress(*_UNRECOGNISED):
        return stack.enter_context(av.open(file, "r", format_name, container_options=options, **_LENIENT))
    return None


def _mp4_box_bytes(head: bytes) -> int:
    size = int.from_bytes(head[:4])
    return int.from_bytes(head[8:16]) if size == 1 else size


def _ebml_element_bytes(head: bytes) -> int:
    width = 9 - int.from_bytes(head[4:5]).bit_length()  # of the size, whose leading zeros count its bytes
    return 4 + width + int.from_bytes(head[4 : 4 + width]) % 2 ** (7 * width)


_TOP_LEVEL_SYNTAX: dict[tuple[int, bytes], Callable[[bytes], int]] = {
    (4, b"ftyp"): _mp4_box_bytes,
    (0, b"\x1a\x45\xdf\xa3"): _ebml_element_bytes,
    (0, b"FLV\x01"): lambda head: 13 if head.startswith(b"FLV") else 15 + int.from_bytes(head[1:4]),
    (0, b"\x30\x26\xb2\x75\x8e\x66\xcf\x11"): lambda head: int.from_bytes(head[16:24], "little"),
}
"""For MP4, Matroska, FLV and ASF: the offset and bytes of the signature, and the length of a top-level element."""
_ELEMENT_HEAD_BYTES = 24


def joined_parts(url: str) -> list[StreamPart]:
    """A part for each of several files that were joined byte by byte, or one for an ordinary file.

    FFmpeg would stop after the first of them, or decode the others with its header.
    """
    with blaming(url, "be read", OSError), open_file(url, block_size=_READ_AHEAD) as file:
        first, size, starts = file.read(_ELEMENT_HEAD_BYTES), file.seek(0, 2), []
        for (at, signature), element_bytes in _TOP_LEVEL_SYNTAX.items():
            position = 0
            while first.startswith(signature, at) and position < size:
                file.seek(position)
                if (head := file.read(_ELEMENT_HEAD_BYTES)).startswith(signature, at):
                    starts.append(position)
                position += (any(head) and element_bytes(head)) or size  # padding ends the search
    parts = [StreamPart(start, stop=stop) for start, stop in pairwise([*starts, size])]
    return parts if len(parts) > 1 else [StreamPart()]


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
