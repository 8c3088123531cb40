"""Which frames a video shows, when, and how each is found again.

A frame's mark is (its stamp, the stamp of the key frame that decoding must start from, and the two numbers of its
`Part`). In MP4 and Matroska with an orderly clock, seeking is exact: the stamp is the timestamp, and the part's offset
is BY_TIME. Elsewhere the stamp is the number of the frame's packet in its part.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dask_sbc.errors import SbcError, counted
from dask_sbc.media.clock import frame_times
from dask_sbc.media.containers import Part, decode, is_raw, nominal_rate, open_video, packets, part_after
from dask_sbc.media.source import MAX_FRAMES
from dask_sbc.media.wholeness import check_whole

BY_TIME = -1
REORDERING = 32  # packets by which a frame can be stored out of its turn
_UNSTAMPED = np.iinfo(np.int64).min
_FRAMING_BYTES = 128  # more than Matroska and FLV put between two packets
_TS_CLOCK = 2**33
_MOST_KEYS_BACK = 3
_LONGEST_DROPOUT = 10.0  # a join upsets a TS's counters as a loss does, so a longer gap there is taken for a pause
_PACKET = np.dtype(
    [
        *((name, np.int64) for name in ("stamp", "position")),
        *((name, np.bool_) for name in ("is_key", "is_hidden", "is_broken", "follows_loss")),
    ]
)
"""A packet `is_hidden` by an edit list, and `is_broken` if it cannot be decoded."""


class Index(NamedTuple):
    """A video's `times`, `marks` and `loss`, as in `Probe`."""

    times: np.ndarray
    marks: np.ndarray
    loss: str


class _Frames(NamedTuple):
    """The frames of one part, in the order shown, and how many packets were broken.

    `is_suspect` says that the frames missing before one, if any, were lost to damage.
    """

    seconds: np.ndarray
    marks: np.ndarray
    is_suspect: np.ndarray
    is_patched: np.ndarray
    broken: int


class _Scan:
    """One pass over a container: a `table` of the video's packets, and the numbers of those `shown`, in order.

    Unless it is `thorough` the decoder reads only each frame's header, which costs next to nothing, and shows none.
    """

    def __init__(self, url: str, part: Part, thorough: bool) -> None:
        self.shown: list[int] = []
        self.patched: set[int] = set()
        self.end = 0.0
        """The latest end of a packet in seconds, sound included."""
        self.next_part: Part | None = None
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
            self._note(decode(stream, None))
            self._restamp(listed)
            # A stream has no header to promise its length.
            may_be_cut = not (self.is_seekable or self.next_part or self.format == "mjpeg")
            if may_be_cut and max(self.shown, default=-1) in self.patched:
                raise SbcError(f"{url}: is cut short: its last frame, at {self.end:.2f} s, is incomplete")
            if not is_raw(container):
                steps = np.diff(np.unique(self.table["stamp"][self.table["stamp"] != _UNSTAMPED])) * self.time_base
                check_whole(container, stream, self.end, float(np.median(steps)) if len(steps) else self.period, url)

    def _rows(self, container: Any, stream: Any) -> Iterator[tuple[int, int, bool, bool, bool, bool]]:
        number, reached, started, skipped, is_short = 0, 0, False, False, False
        position, due, is_broken = None, None, False
        for packet in packets(container):
            # AVI has no presentation times: its frames are shown at the times at which its packets are stored.
            stamp = packet.dts if self.format == "avi" or packet.pts is None else packet.pts
            if stamp is not None:
                self.end = max(self.end, (stamp + (packet.duration or 0)) * float(packet.time_base))
            if self.format in ("matroska", "flv") and packet.pos is not None:  # these skip damage in silence
                skipped |= number > 0 and packet.pos - reached > _FRAMING_BYTES
                reached = max(reached, packet.pos) + packet.size
            if packet.stream.index != stream.index:
                if packet.stream.type == "video" and packet.pos is not None:
                    self._other_video = min(self._other_video, packet.pos)
                continue
            if number > MAX_FRAMES:
                raise SbcError(f"{self._url}: is past the limit of {MAX_FRAMES:,} frames; split it")
            jumps = None not in (due, packet.dts) and abs(packet.dts - due) * self.time_base > 3 * self.period
            if jumps and position is not None and self._hands_over(position):
                return
            position, due = packet.pos or position, packet.dts
            packet.pts = packet.dts = number
            started, is_short = started or packet.is_keyframe, packet.is_corrupt
            # A recording may begin between two key frames. That is no loss, unless its first one was wiped.
            is_broken = not self._take(stream, packet) if started else is_broken or not any(memoryview(packet))
            row = packet.is_keyframe, packet.is_discard, is_broken, skipped or packet.is_corrupt
            yield _UNSTAMPED if stamp is None else stamp, packet.pos or 0, *row
            number, skipped = number + 1, False
        if is_short and self.format != "mpegts":  # there the flag marks a mere gap in a counter
            raise SbcError(f"{self._url}: is cut short at {self.end:.1f} s")
        if position is not None:
            self._hands_over(position)

    def _take(self, stream: Any, packet: Any) -> bool:
        """Decode a packet, and say whether it could be."""
        if self.format == "mjpeg" and b"\xff\xd9" not in bytes(packet):  # the decoder would show half a JPEG
            return False
        self._note(frames := decode(stream, packet))
        return frames is not None

    def _note(self, frames: list[Any] | None) -> None:
        self.shown += [frame.pts for frame in frames or () if frame.pts is not None]
        self.patched.update(frame.pts for frame in frames or () if frame.is_corrupt)

    def _restamp(self, listed: dict[int, int]) -> None:
        """FFmpeg stamps an AVI's packets by counting them. Where some are lost, only its index has the true times."""
        stamps = np.array([listed.get(position - 8, -1) for position in self.table["position"].tolist()], np.int64)
        if len(listed) > len(stamps) > 0 and stamps.min() >= 0:
            lost = stamps - self.table["stamp"]
            self.table["stamp"], self.end = stamps, max(self.end, (stamps[-1] + 1) * self.time_base)
            self.table["follows_loss"] |= np.diff(lost, prepend=0) > 0

    @property
    def is_damaged(self) -> bool:
        return bool(self.table["is_broken"].any() or self.table["follows_loss"].any())

    @property
    def has_orderly_clock(self) -> bool:
        """Whether a timestamp names one frame, and sorting by it gives the order in which they are shown."""
        stamps, is_key = self.table["stamp"], self.table["is_key"]
        latest = (is_key | (not self.reorders))[1:]
        # What an edit list hides between two edits takes the timestamps of frames that are shown.
        visible, hidden = stamps[~self.table["is_hidden"]], stamps[self.table["is_hidden"]]
        return bool(
            len(visible)
            and stamps.min() > _UNSTAMPED
            and len(np.unique(stamps)) == len(stamps)
            and (stamps[1:] > np.maximum.accumulate(stamps)[:-1])[latest].all()
            and not ((hidden > visible.min()) & (hidden < visible.max())).any()
        )

    def _hands_over(self, position: int) -> bool:
        """Whether another PID takes over after the packet at this byte. Video beside ours is another camera's."""
        if self.format == "mpegts" and self._other_video > position:
            following = part_after(self._url, position)
            self.next_part = following if following and following.pid != self._pid else None
        return self.next_part is not None

    def frames(self) -> _Frames:
        table = self.table
        if self.is_thorough:
            shown = np.array(self.shown, np.int64)
        else:
            shown = np.argsort(table["stamp"], kind="stable")
            shown = shown[np.argmax(table["is_key"][shown]) :]
            shown = shown[~table["is_hidden"][shown]]
        stamps = table["stamp"][np.sort(shown) if self.format == "avi" else shown]
        is_patched = np.isin(shown, list(self.patched))
        damage = np.sort([*np.flatnonzero(table["is_broken"] | table["follows_loss"]), *self.patched])
        entry = _entries(shown, table["is_key"][shown], damage)
        by_time = self.is_seekable and self.has_orderly_clock and bool((np.diff(stamps) > 0).all())
        found_by = stamps if by_time else shown
        marks = np.column_stack(
            [found_by, found_by[entry], np.tile(Part(BY_TIME) if by_time else self._part, (len(shown), 1))]
        )
        since = shown[entry[np.maximum(np.arange(len(shown)) - 1, 0)]] - REORDERING
        is_suspect = np.searchsorted(damage, shown + REORDERING) > np.searchsorted(damage, since)
        ticks = stamps % _TS_CLOCK if self.format == "mpegts" else stamps  # FFmpeg carries a few frames past a wrap
        seconds = np.where(stamps == _UNSTAMPED, np.nan, ticks * self.time_base)
        if self.format == "mpegts":
            is_suspect &= ~(np.diff(seconds, prepend=np.nan) > _LONGEST_DROPOUT)
        return _Frames(seconds, marks, is_suspect, is_patched, int(table["is_broken"].sum()))


def _entries(shown: np.ndarray, is_key: np.ndarray, damage: np.ndarray) -> np.ndarray:
    """For each frame, the one that decoding starts from. `shown` and `damage` are numbers of packets.

    A decoder patches damage from what it has seen. So that it has always seen the same, it starts a key frame earlier.
    """
    keys = np.union1d(0, np.flatnonzero(is_key))[: len(shown)]
    ends = np.append(shown[keys[1:]], np.inf)
    is_clean = np.searchsorted(damage, shown[keys]) == np.searchsorted(damage, ends, side="right")
    own = np.arange(len(keys))
    start = np.maximum(np.maximum.accumulate(np.where(is_clean, own, 0)), own - _MOST_KEYS_BACK)
    return np.asarray(keys[start][np.searchsorted(keys, np.arange(len(shown)), side="right") - 1])


def index_video(url: str, fps: float | None = None) -> Index:
    """Index a file. With `fps` its frames come at that rate, whatever it says."""
    scan = _Scan(url, Part(), thorough=False)
    if not scan.is_thorough and (scan.is_damaged or not scan.has_orderly_clock):
        scan = _Scan(url, Part(), thorough=True)
    parts, period = [scan.frames()], scan.period
    while scan.next_part is not None:
        scan = _Scan(url, scan.next_part, thorough=True)
        parts.append(scan.frames())
    seconds, marks, is_suspect, is_patched = (np.concatenate(column) for column in list(zip(*parts, strict=True))[:4])
    if not len(marks):
        raise SbcError(f"{url}: holds no frames")
    times = frame_times(seconds, period)
    if fps is not None:
        times = np.append(0, np.cumsum(np.maximum(1, np.rint(np.diff(times) / (times[-1] - times[-2]))))) / fps
    return Index(times, marks, _loss(times, is_suspect, is_patched, sum(part.broken for part in parts)))


def _loss(times: np.ndarray, is_suspect: np.ndarray, is_patched: np.ndarray, broken: int) -> str:
    """What damage has cost, in words. Frames that left no packet behind are counted by the gaps in time."""
    period = times[-1] - times[-2]
    missing = np.maximum(np.rint(np.diff(times[:-1], prepend=0) / period) - 1, 0) * is_suspect
    lost, patched = max(broken, int(missing.sum())), int(is_patched.sum())
    costs = [f"{counted(lost, 'frame')} ({lost * period:.2f} s) lost"] * (lost > 0)
    costs += [f"{counted(patched, 'frame')} patched by the decoder"] * (patched > 0)
    places = np.flatnonzero(np.append(missing[1:] > 0, False) | is_patched)
    where = f", first at {times[places[0]]:.1f} s" if len(places) else ""
    return f"is damaged{where}: {' and '.join(costs)}" if costs else ""
