"""Indexing a video: its frames, their times, how to seek to each, and what was lost to damage.

A row of `Probe.marks` is (stamp, stamp of the key frame to decode from, *`StreamPart`, that key frame's byte or 0).
In MP4 and Matroska with consistent timestamps, seeking is exact: the stamp is the timestamp, and the part's PID is
BY_TIME. Elsewhere the stamp is the number of the frame's packet in its part.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dask_sbc.errors import SbcError, counted
from dask_sbc.media.containers import (
    StreamPart,
    check_not_truncated,
    decode,
    joined_parts,
    lacks_timestamps,
    nominal_rate,
    open_video,
    packets,
    part_after,
)
from dask_sbc.media.source import MAX_FRAMES
from dask_sbc.media.timeline import frame_times

BY_TIME = -1
MAX_REORDERING = 32  # packets between a frame's places in decoding order and display order
_UNSTAMPED = np.iinfo(np.int64).min
_FRAMING_BYTES = 128  # more than Matroska and FLV put between two packets
_BYTE_SEEKABLE = "mpegts", "avi", "h264", "hevc", "mjpeg"
_TS_CLOCK = 2**33
_MAX_KEYS_BACK = 3
_LONGEST_DROPOUT = 10.0  # seconds. Joining TS files breaks their counters too, so a longer gap counts as a pause
_FLAGS = "is_key", "is_hidden", "is_broken", "follows_loss"
_PACKET = np.dtype([("stamp", np.int64), ("position", np.int64), *((flag, np.bool_) for flag in _FLAGS)])
"""A packet `is_hidden` by an edit list, and `is_broken` if it cannot be decoded."""


class _PartFrames(NamedTuple):
    """The frames of one part in display order.

    `is_suspect` marks frames near damage, so that a gap before one is a loss. `is_patched` marks error concealment.
    """

    seconds: np.ndarray
    marks: np.ndarray
    is_suspect: np.ndarray
    is_patched: np.ndarray


class _PacketScan:
    """One pass over a part: a `table` of its video packets, and the numbers of those `shown`, in display order.

    Unless it is `thorough`, the decoder only parses each frame's header, which is nearly free, and `shown` stays empty.
    """

    def __init__(self, url: str, part: StreamPart, thorough: bool) -> None:
        self.shown: list[int] = []
        self.patched: set[int] = set()
        self.end = 0.0
        """The latest end of a packet in seconds, sound included."""
        self.next_part: StreamPart | None = None
        self._url, self._part, self._other_video = url, part, np.inf
        with open_video(url, part) as (container, stream):
            self._pid = stream.id
            self.format: str = container.format.name.partition(",")[0]
            self.is_seekable, self.time_base = self.format in ("mov", "matroska"), float(stream.time_base)
            self.period, self.reorders = 1 / nominal_rate(stream), bool(stream.codec_context.has_b_frames)
            self.is_thorough = thorough or not self.is_seekable
            if not self.is_thorough:
                stream.codec_context.skip_frame = "ALL"
            listed = {e.pos: e.timestamp for e in stream.index_entries if e.size} if self.format == "avi" else {}
            self.table = np.fromiter(self._rows(container, stream), _PACKET)
            self._record(decode(stream, None))
            self._correct_avi_stamps(listed)
            # A stream has no header that states its length.
            may_be_cut = not (self.is_seekable or self.next_part or self.format == "mjpeg")
            if may_be_cut and max(self.shown, default=-1) in self.patched:
                raise SbcError(f"{url}: is cut short: its last frame, at {self.end:.2f} s, is incomplete")
            if not lacks_timestamps(container):
                steps = np.diff(np.unique(self.table["stamp"][self.table["stamp"] != _UNSTAMPED])) * self.time_base
                period = float(np.median(steps)) if len(steps) else self.period
                check_not_truncated(container, stream, self.end, period, url)

    def _rows(self, container: Any, stream: Any) -> Iterator[tuple[int, int, bool, bool, bool, bool]]:
        number, reached, started, skipped, is_short = 0, 0, False, False, False
        position, due, is_broken, own = None, None, False, stream.index
        for packet in packets(container):
            # AVI has no presentation times: its frames are shown at the times at which its packets are stored.
            stamp = packet.dts if self.format == "avi" or packet.pts is None else packet.pts
            if stamp is not None:
                tick = self.time_base if packet.stream_index == own else float(packet.time_base)  # a Fraction is slow
                self.end = max(self.end, (stamp + (packet.duration or 0)) * tick)
            if self.format in ("matroska", "flv") and packet.pos is not None:  # these demuxers skip damage silently
                skipped |= number > 0 and packet.pos - reached > _FRAMING_BYTES
                reached = max(reached, packet.pos) + packet.size
            if packet.stream_index != own:
                if packet.stream.type == "video" and packet.pos is not None:
                    self._other_video = min(self._other_video, packet.pos)
                continue
            if number > MAX_FRAMES:
                raise SbcError(f"{self._url}: is past the limit of {MAX_FRAMES:,} frames; split it")
            jumps = None not in (due, packet.dts) and abs(packet.dts - due) * self.time_base > 3 * self.period
            if jumps and position is not None and self._pid_changes(position):
                return
            position, due = packet.pos or position, packet.dts
            packet.pts = packet.dts = number
            started, is_short = started or packet.is_keyframe, packet.is_corrupt
            # A recording may begin between two key frames. That is no loss, unless its first one was wiped.
            is_broken = not self._try_decode(stream, packet) if started else is_broken or not any(memoryview(packet))
            row = packet.is_keyframe, packet.is_discard, is_broken, skipped or packet.is_corrupt
            yield _UNSTAMPED if stamp is None else stamp, packet.pos or 0, *row
            number, skipped = number + 1, False
        if is_short and self.format != "mpegts":  # there the flag marks a mere gap in a counter
            raise SbcError(f"{self._url}: is cut short at {self.end:.1f} s")
        if position is not None:
            self._pid_changes(position)

    def _try_decode(self, stream: Any, packet: Any) -> bool:
        """Decode a packet, and return whether that succeeded."""
        if self.format == "mjpeg" and b"\xff\xd9" not in bytes(packet):  # the decoder would show half a JPEG
            return False
        self._record(frames := decode(stream, packet))
        return frames is not None

    def _record(self, frames: list[Any] | None) -> None:
        for frame in frames or ():
            if frame.pts is not None:
                self.shown.append(frame.pts)
            if frame.is_corrupt:
                self.patched.add(frame.pts)

    def _correct_avi_stamps(self, listed: dict[int, int]) -> None:
        """FFmpeg stamps an AVI's packets by counting them. Where some are lost, only its index has the true times."""
        stamps = np.array([listed.get(position - 8, -1) for position in self.table["position"].tolist()], np.int64)
        if len(listed) > len(stamps) > 0 and stamps.min() >= 0:
            lost = stamps - self.table["stamp"]
            self.table["stamp"], self.end = stamps, max(self.end, (stamps[-1] + 1) * self.time_base)
            self.table["follows_loss"] |= np.diff(lost, prepend=0) > 0

    @property
    def damaged(self) -> np.ndarray:
        """A flag for each packet that is broken or follows a loss."""
        return self.table["is_broken"] | self.table["follows_loss"]

    @property
    def has_consistent_stamps(self) -> bool:
        """Whether timestamps are unique, and sorting by them gives the display order."""
        stamps, is_key = self.table["stamp"], self.table["is_key"]
        latest = (is_key | (not self.reorders))[1:]
        # Frames that an edit list hides between two edits reuse the timestamps of visible ones.
        visible, hidden = stamps[~self.table["is_hidden"]], stamps[self.table["is_hidden"]]
        return bool(
            len(visible)
            and stamps.min() > _UNSTAMPED
            and len(np.unique(stamps)) == len(stamps)
            and (stamps[1:] > np.maximum.accumulate(stamps)[:-1])[latest].all()
            and not ((hidden > visible.min()) & (hidden < visible.max())).any()
        )

    def _pid_changes(self, position: int) -> bool:
        """Whether another PID takes over after this byte. One that runs alongside is a second camera."""
        if self.format == "mpegts" and self._other_video > position:
            following = part_after(self._url, position)
            self.next_part = following if following and following.pid != self._pid else None
        return self.next_part is not None

    def frames(self) -> _PartFrames:
        table = self.table
        if self.is_thorough:
            shown = np.array(self.shown, np.int64)
        else:
            shown = np.argsort(table["stamp"], kind="stable")
            shown = shown[np.argmax(table["is_key"][shown]) :]
            shown = shown[~table["is_hidden"][shown]]
        stamps = table["stamp"][np.sort(shown) if self.format == "avi" else shown]
        is_patched = np.isin(shown, list(self.patched))
        damage = np.sort([*np.flatnonzero(self.damaged), *self.patched])
        entry = _entry_points(shown, table["is_key"][shown], damage)
        by_time = self.is_seekable and self.has_consistent_stamps and bool((np.diff(stamps) > 0).all())
        found_by = stamps if by_time else shown
        part = self._part._replace(pid=BY_TIME) if by_time else self._part
        # Packets that share a position cannot be told apart after a seek.
        is_distinct = np.diff(table["position"], prepend=0) > 0
        positions = (table["position"] * is_distinct * (self.format in _BYTE_SEEKABLE))[shown[entry]]
        marks = np.column_stack([found_by, found_by[entry], np.tile(part, (len(shown), 1)), positions])
        since = shown[entry[np.maximum(np.arange(len(shown)) - 1, 0)]] - MAX_REORDERING
        is_suspect = np.searchsorted(damage, shown + MAX_REORDERING) > np.searchsorted(damage, since)
        ticks = stamps % _TS_CLOCK if self.format == "mpegts" else stamps  # FFmpeg carries a few frames past a wrap
        seconds = np.where(stamps == _UNSTAMPED, np.nan, ticks * self.time_base)
        if self.format == "mpegts":
            is_suspect &= ~(np.diff(seconds, prepend=np.nan) > _LONGEST_DROPOUT)
        return _PartFrames(seconds, marks, is_suspect, is_patched)


def _entry_points(shown: np.ndarray, is_key: np.ndarray, damage: np.ndarray) -> np.ndarray:
    """For each frame, the key frame to start decoding from. `shown` and `damage` are packet numbers.

    Error concealment depends on earlier frames. To make it repeatable, a damaged GOP is entered from an intact one.
    """
    keys = np.union1d(0, np.flatnonzero(is_key))[: len(shown)]
    ends = np.append(shown[keys[1:]], np.inf)
    is_clean = np.searchsorted(damage, shown[keys]) == np.searchsorted(damage, ends, side="right")
    own = np.arange(len(keys))
    start = np.maximum(np.maximum.accumulate(np.where(is_clean, own, 0)), own - _MAX_KEYS_BACK)
    return keys[start][np.searchsorted(keys, np.arange(len(shown)), side="right") - 1]


def _scans(url: str) -> Iterator[_PacketScan]:
    """A scan of each part of a file, in order."""
    part: StreamPart | None
    for part in joined_parts(url):
        while part is not None:
            scan = _PacketScan(url, part, thorough=False)
            if not scan.is_thorough and (scan.damaged.any() or not scan.has_consistent_stamps):
                scan = _PacketScan(url, part, thorough=True)
            yield scan
            part = scan.next_part


def index_video(url: str, fps: float | None = None) -> tuple[np.ndarray, np.ndarray, str]:
    """A video's `times`, `marks` and `loss`, as in `Probe`. `fps` overrides the frame rate that it states."""
    scans = list(_scans(url))
    seconds, marks, is_suspect, is_patched = map(np.concatenate, zip(*(scan.frames() for scan in scans), strict=True))
    broken = sum(int(scan.table["is_broken"].sum()) for scan in scans)
    if not len(marks):
        raise SbcError(f"{url}: holds no frames")
    times = frame_times(seconds, scans[0].period)
    if fps is not None:
        times = np.append(0, np.cumsum(np.maximum(1, np.rint(np.diff(times) / (times[-1] - times[-2]))))) / fps
    return times, marks, _describe_damage(times, is_suspect, is_patched, broken)


def _describe_damage(times: np.ndarray, is_suspect: np.ndarray, is_patched: np.ndarray, broken: int) -> str:
    """The message for `Probe.loss`. Frames that left no packet behind are counted from the gaps in time."""
    period = times[-1] - times[-2]
    missing = np.maximum(np.rint(np.diff(times[:-1], prepend=0) / period) - 1, 0) * is_suspect
    lost, patched = max(broken, int(missing.sum())), int(is_patched.sum())
    costs = [f"{counted(lost, 'frame')} ({lost * period:.2f} s) lost"] * (lost > 0)
    costs += [f"{counted(patched, 'frame')} patched by the decoder"] * (patched > 0)
    places = np.flatnonzero(np.append(missing[1:] > 0, False) | is_patched)
    where = f", first at {times[places[0]]:.1f} s" if len(places) else ""
    return f"is damaged{where}: {' and '.join(costs)}" if costs else ""
