"""Events as records: their ids and clock times, and recognising them when an item is scored again."""

import base64
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import count
from math import prod

from dask_sbc.store.extents import Event
from dask_sbc.store.manifest import key_of
from dask_sbc.store.records import Item


def with_ids(events: Sequence[Event], item: Item, taken: Sequence[Event] = ()) -> list[Event]:
    """Give an id to each event that has none. It follows from the item's name and content and the event's extent."""
    used, named = {event.id for event in (*events, *taken)}, []
    for event in events:
        if not event.id:
            ids = (_id(item.name, item.digest, _extent(event), attempt) for attempt in count())
            event = event._replace(id=next(one for one in ids if one not in used))
            used.add(event.id)
        named.append(event)
    return named


def _id(*facts: object) -> str:
    """It begins with a letter, so that no spreadsheet takes it for a number."""
    return "e" + base64.b32encode(bytes.fromhex(key_of(*facts))).decode().lower()[:9]


def with_times(events: Sequence[Event], item_start: datetime | None) -> list[Event]:
    """Set each event's `start_time` from the time at which its item began."""
    return [
        event._replace(start_time=utc_text(item_start and item_start + timedelta(seconds=event.start_seconds)))
        for event in events
    ]


def utc_text(time: datetime | None) -> str:
    """ISO 8601 of a fixed width, as 2026-03-01T22:15:07.400Z, or nothing."""
    return "" if time is None else time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def recognise(found: Sequence[Event], known: Sequence[Event]) -> tuple[list[Event], list[Event]]:
    """Hand the id and acceptance of known events on to found ones, and return these and the known ones left over.

    Two events are the same if half of the smaller lies in the other, in time and place. The most alike pair first.
    """
    pairs = [(_likeness(new, old), n, k) for n, new in enumerate(found) for k, old in enumerate(known)]
    heirs: dict[int, int] = {}
    left = dict(enumerate(known))
    for _, n, k in sorted((pair for pair in pairs if pair[0]), reverse=True):
        if n not in heirs and k in left:
            heirs[n] = k
            del left[k]
    events = [
        new._replace(id=known[heirs[n]].id, accepted=known[heirs[n]].accepted) if n in heirs else new
        for n, new in enumerate(found)
    ]
    return events, list(left.values())


def _extent(event: Event) -> tuple[tuple[int, int], ...]:
    return (event.start_frame, event.end_frame + 1), (event.y0, event.y1), (event.x0, event.x1)


def _likeness(one: Event, other: Event) -> float:
    """Intersection over union, or 0 for different events. A fault of the camera covers everything else in view."""
    if one.fault != other.fault or one.start_frame > other.end_frame or other.start_frame > one.end_frame:
        return 0
    extents = _extent(one), _extent(other)
    sizes = [prod(until - since for since, until in extent) for extent in extents]
    shared = prod(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a, b in zip(*extents, strict=True))
    return shared / (sum(sizes) - shared) if 2 * shared >= min(sizes) > 0 else 0
