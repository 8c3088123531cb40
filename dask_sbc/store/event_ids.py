"""Events' ids, which they keep when they are found again, and their clock times."""

import base64
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import count
from math import prod

from dask_sbc.store.extents import Event
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Item


def with_ids(events: Sequence[Event], item: Item, taken: Sequence[Event] = (), camera: str = "") -> list[Event]:
    """Give an id to each event that has none: a hash of the camera, the item's name and content, and the extent."""
    used, named = {event.id for event in (*events, *taken)}, []
    for event in events:
        if not event.id:
            keys = (key_of(camera, item.name, item.digest, _extent(event), attempt) for attempt in count())
            # An id begins with a letter, so that no spreadsheet takes it for a number.
            ids = ("e" + base64.b32encode(bytes.fromhex(key)).decode().lower()[:9] for key in keys)
            event = event._replace(id=next(one for one in ids if one not in used))
            used.add(event.id)
        named.append(event)
    return named


def with_times(events: Sequence[Event], item_start: datetime | None) -> list[Event]:
    """Set each event's `start_time` from the time at which its item began."""
    return [
        event._replace(start_time=utc_text(item_start and item_start + timedelta(seconds=event.start_seconds)))
        for event in events
    ]


def utc_text(time: datetime | None) -> str:
    """Format a time as ISO 8601 of a fixed width, such as 2026-03-01T22:15:07.400Z. None gives an empty string."""
    return "" if time is None else time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def match_events(found: Sequence[Event], known: Sequence[Event]) -> tuple[list[Event], list[Event]]:
    """Match found events to known ones, one to one, the pair with the highest overlap first.

    Return the found events, each with the id and acceptance of its match, and the known events that have no match.
    """
    pairs = [(_overlap(new, old), n, k) for n, new in enumerate(found) for k, old in enumerate(known)]
    matched: dict[int, Event] = {}
    unmatched = dict(enumerate(known))
    for _, n, k in sorted((pair for pair in pairs if pair[0]), reverse=True):
        if n not in matched and k in unmatched:
            old = unmatched.pop(k)
            matched[n] = found[n]._replace(id=old.id, accepted=old.accepted)
    return [matched.get(n, new) for n, new in enumerate(found)], list(unmatched.values())


def split_off(matched: Sequence[Event], known: Sequence[Event]) -> list[tuple[Event, Event]]:
    """Each event with a new id that lies mostly within a known one of the same rule, with that one."""
    ids = {event.id for event in known}
    pairs = ((new, old) for new in matched if new.id not in ids for old in known if _overlap(new, old))
    return [(new, old) for new, old in pairs if _size(new) <= _size(old) and new.rule == old.rule]


def _size(event: Event) -> int:
    return prod(until - since for since, until in _extent(event))


def _extent(event: Event) -> tuple[tuple[int, int], ...]:
    return (event.start_frame, event.end_frame + 1), (event.y0, event.y1), (event.x0, event.x1)


def _overlap(one: Event, other: Event) -> float:
    """Intersection over union in time and space, or 0 if less than half of the smaller event lies in the other.

    A camera fault overlaps everything in view, so it matches only the same fault.
    """
    if one.fault != other.fault or one.start_frame > other.end_frame or other.start_frame > one.end_frame:
        return 0
    extents, sizes = (_extent(one), _extent(other)), (_size(one), _size(other))
    shared = prod(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a, b in zip(*extents, strict=True))
    return shared / (sum(sizes) - shared) if 2 * shared >= min(sizes) > 0 else 0
