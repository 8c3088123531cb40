"""Copying a camera's live stream into short Matroska files, without re-encoding.

An address may hold a login, and FFmpeg's errors name the address, so only their bare causes are passed on.
"""

import errno
import io
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from fractions import Fraction
from typing import Any, NamedTuple

import av

from dask_sbc.errors import SbcError
from dask_sbc.media.containers import lacks_timestamps, packets

SCHEMES = "rtsp://", "rtsps://", "http://", "https://"
_OPTIONS = {
    "protocol_whitelist": "rtsp,rtsps,rtp,tcp,tls,http,https",  # so a camera cannot have a local file read
    "format_whitelist": "rtsp,mpjpeg,mjpeg,jpeg_pipe,mpegts,flv,hls,mov,matroska",
    "analyzeduration": "1000000",
    "fpsprobesize": "0",
}
_RTSP_OPTIONS = {  # PyAV warns if another format is given them
    "rtsp_transport": "tcp",  # UDP would lose packets, and open ports on every interface
    "allowed_media_types": "video",
}
_TIMEOUT_SECONDS, _MAX_DRIFT_SECONDS, _SHORTEST_SECONDS, _MAX_BYTES = 10.0, 10.0, 1.0, 2**28


class Recording(NamedTuple):
    """The bytes of a video file, and the time of its first frame."""

    start: datetime
    data: bytes


def recordings(address: str, seconds: float) -> Iterator[Recording | None]:
    """Yield files of about these `seconds`, cut at key frames, and None after each packet, so the caller can stop.

    When the stream ends or fails, the remaining frames are yielded and an `SbcError` is raised.
    """
    held, held_bytes, cause = list[tuple[float, Any]](), 0, "the stream has ended"
    options = _OPTIONS | _RTSP_OPTIONS if address.lower().startswith("rtsp") else _OPTIONS
    with ExitStack() as stack:
        try:
            container = stack.enter_context(av.open(address, container_options=options, timeout=_TIMEOUT_SECONDS))
            if not container.streams.video:
                raise SbcError("the stream holds no video")
            for moment, packet in _timed_packets(container):
                if held and packet.is_keyframe and not 0 <= moment - held[0][0] < seconds - 0.01:
                    yield _muxed(held)
                    held, held_bytes = [], 0
                # Frames before a key frame cannot be decoded without what came before it.
                if (packet.is_keyframe and not held) or (held and moment > held[0][0]):
                    held.append((moment, packet))
                    held_bytes += packet.size
                if held_bytes > _MAX_BYTES:
                    raise SbcError("the stream has no key frames; set the camera to send one every second or two")
                yield None
        except av.error.ExitError:
            cause = "it does not answer"
        except (av.FFmpegError, OSError) as error:
            hint = "; give the address of its video, and not of a page or a snapshot" * (error.errno == errno.EINVAL)
            cause = (error.strerror or "it broke off") + hint
        if len(held) > 2 and held[-1][0] - held[0][0] >= _SHORTEST_SECONDS:
            with suppress(av.FFmpegError):  # the first error is the cause
                yield _muxed(held[:-1])  # the last frame may be incomplete
    raise SbcError(cause)


def _timed_packets(container: Any) -> Iterator[tuple[float, Any]]:
    """Each video packet with its POSIX time. Intervals come from the stream, and the offset from the system clock."""
    by_arrival, offset = lacks_timestamps(container) or "jpeg" in container.format.name, None
    for packet in packets(container, container.streams.video[0]):
        now = time.time()
        if by_arrival:
            packet.is_keyframe |= "jpeg" in container.format.name
            yield now, packet
        elif packet.pts is not None:
            stamp = float(packet.pts * packet.time_base)
            # HLS and a stalled network give some seconds at once, so only a larger difference resets the clock.
            if offset is None or (packet.is_keyframe and abs(stamp + offset - now) > _MAX_DRIFT_SECONDS):
                offset = now - stamp
            yield stamp + offset, packet


def _muxed(held: list[tuple[float, Any]]) -> Recording:
    file, (began, first) = io.BytesIO(), held[0]
    start = datetime.fromtimestamp(round(began, 3), UTC)
    with av.open(file, "w", format="matroska") as container:
        container.metadata["creation_time"] = start.isoformat().replace("+00:00", "Z")
        stream = container.add_stream_from_template(first.stream, opaque=True)
        for moment, packet in held:
            # Matroska stores only the times of display. Cameras often give wrong times of decoding, or none.
            packet.time_base = Fraction(1, 1000)
            packet.stream, packet.pts, packet.dts, packet.duration = stream, round((moment - began) * 1000), 0, 0
            container.mux(packet)
    return Recording(start, file.getvalue())
