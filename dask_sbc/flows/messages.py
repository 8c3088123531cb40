"""Messages for people: a sentence with the camera, the local time and the reason, and a still."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta, tzinfo
from typing import Any

from dask_sbc.errors import counted
from dask_sbc.flows.frames import FrameReader
from dask_sbc.media.drawing import box_overlay, picture_bytes
from dask_sbc.store.records import Item, scaled_size

Message = Mapping[str, Any]
_REASONS = {
    "composition": "something looks or moves unlike anything known",
    "speed": "something moves unusually fast",
    "place": "something passes where nothing usually does",
    "still": "something was left or taken, or lies still",
    "appearance": "something is new at its place",
    "flicker": "something flickers",
    "hour": "something passes at an hour when the place is usually empty",
    "movement": "something moves",
    "covered": "the camera is covered",
    "frozen": "the picture is frozen",
    "defocused": "the camera is out of focus",
    "moved": "the camera was moved",
}
_MARKUP = re.compile(r"[@<>*~`|\[\]#&\\:]|(?<![^\W_])_|_(?![^\W_])|^[-+]")
_MOST_LISTED, _STILL_SIDE = 8, 720


def inert(name: str) -> str:
    """Escape a name for chats, by replacing the characters of markup and mentions with their full-width forms.

    >>> inert("@everyone *front_door*")
    '＠everyone ＊front_door＊'
    """
    printable = "".join(letter if letter.isprintable() else " " for letter in name[:200])
    return _MARKUP.sub(lambda sign: chr(ord(sign[0]) + 0xFEE0), printable)


def sentence(event: Message, zone: tzinfo | None) -> str:
    """Describe a row of events.csv. Its time is given in `zone`, or else in the machine's."""
    is_picture = event["end_frame"] == 0 and not event["fault"]
    reason = _REASONS.get(event["fault"] or event["kind"], "something is unusual")
    place = "/".join(inert(name) for name in (event["camera"], event["item"]) if name)
    if event["start_time"]:
        time = datetime.fromisoformat(event["start_time"]).astimezone(zone)
        place = f"{inert(event['camera'] or event['item'])}, {time:%a} {time.day} {time:%b at %H:%M:%S %Z}"
    elif not is_picture:
        place += f", {timedelta(seconds=int(event['start_seconds']))} into the file"
    rule = f"rule “{inert(event['rule'])}”, " if event.get("rule") else ""
    return f"{place}: {'it looks unlike the good pictures' if is_picture else reason} ({rule}event {event['id']})."


def digest(events: Sequence[Message]) -> str:
    """One text for several events, which lists the "text" of those that score highest."""
    highest = sorted(events, key=lambda event: -event["peak_score"])[:_MOST_LISTED]
    rest = [f"The report has {len(events) - len(highest)} more."] * (len(events) > len(highest))
    return "\n".join([f"{counted(len(events), 'event')}:", *(one["text"] for one in events if one in highest), *rest])


def still(item: Item, event: Message) -> bytes:
    """A JPEG of the event's peak with its box. Raises `SbcError` if the source has gone."""
    reader = FrameReader(item, scaled_size(item.size, min(_STILL_SIDE, *item.size)))
    (frame,) = reader.source_frames([min(event["peak_frame"], item.frames - 1)])
    x0, y0, x1, y1 = (round(event[side] * len(frame) / item.size[0]) for side in ("x0", "y0", "x1", "y1"))
    return picture_bytes(box_overlay(frame, x0, y0, max(x1, x0 + 1), max(y1, y0 + 1)), "JPEG")
