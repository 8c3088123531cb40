"""Reading references of earlier format versions."""

import math
from typing import Any

import msgspec
import numpy as np

from dask_sbc.detection.base import ChannelState
from dask_sbc.detection.channels.layout import with_margins
from dask_sbc.detection.tails import ExponentialTail
from dask_sbc.store.arrays import load_arrays
from dask_sbc.store.contents import Contents, ObservationRecord, ShardRecord
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Item, Key, Settings

FORMAT_2_CAUSES = (
    *("composition", "speed", "direction", "place", "still", "covered", "frozen", "defocused", "moved"),
    *("composition", "pretrained", "place"),
)


class _ListedState(msgspec.Struct):
    """A reference's state of version 1 or 2, which lists everything in its one file."""

    settings: Settings
    model: Key
    items: list[Item]
    shards: list[ShardRecord]
    observations: list[ObservationRecord] = []
    pretrained: Key | None = None

    def __post_init__(self) -> None:
        owners = [segment.item for shard in self.shards for segment in shard.segments]
        if not self.items or owners != sorted(owners) or set(owners) != set(range(len(self.items))):
            raise ValueError("its shards do not hold its items")
        if len(self.observations) != len(self.items) * self.settings.is_observed:
            raise ValueError("it lacks the observations of its items")


def _upgrade_state(version: int, content: dict[str, Any], folder: Folder) -> Any:
    """Version 1 names neither its descriptor nor its channels."""
    stored = msgspec.convert(content.get("settings"), dict[str, Any])
    features = stored.get("features") or ("video" if stored.get("temporal") else "image")
    content = content | {"settings": {"channels": ["composition"]} | stored | {"features": features}}
    if version >= 3:
        return content
    listed = msgspec.convert(content, _ListedState)
    empty = Contents(listed.settings, listed.model, pretrained=listed.pretrained)
    return empty.extended(listed.items, listed.shards, listed.observations)


class _Reference2(msgspec.Struct):
    """What differs in a reference's manifest of version 2: tails by position, and an excerpt's causes as bits."""

    scales: tuple[list[tuple[float, float, float]], list[float]] | None = None
    balance: tuple[list[ExponentialTail], float, bool] | None = None
    accepted: dict[str, Key] = {}
    later: tuple[int, int] = (0, 0)


def _upgrade_reference(version: int, content: dict[str, Any], folder: Folder) -> Any:
    old, fusion = msgspec.convert(content, _Reference2), None
    if old.scales:
        tails = [ExponentialTail(level, per_bit / math.log(2), 2**-bits, 10) for level, bits, per_bit in old.scales[0]]
        fusion = {"type": "video", "channels": FORMAT_2_CAUSES[:5], "tails": tails, "fault_limits": old.scales[1]}
    elif old.balance:
        (composition, pretrained, *place), weight, has_network = old.balance
        fusion = {
            "type": "pictures",
            "channels": ["composition", *["pretrained"] * has_network, "place"],
            "tails": [composition, *[pretrained] * has_network, *with_margins(place, weight)],
            "weights": [1.0, *[1.0] * has_network, weight],
        }
    accepted = {}
    for event, key in old.accepted.items():
        bits = int(load_arrays(folder / "accepted" / key, "causes")[0][0])
        accepted[event] = key, sorted({name for bit, name in enumerate(FORMAT_2_CAUSES) if bits >> bit & 1})
    return content | {"fusion": fusion, "accepted": accepted, "appended": old.later}


def channel_states(folder: Folder, key: str, settings: Settings) -> dict[str, ChannelState]:
    """What format 2 keeps in `places` for pictures and in `lessons` for video, or nothing if there is no such group."""
    if folder.exists(f"places/{key}"):
        layouts, items, whiteners = load_arrays(folder / "places" / key, "layouts", "items", "whiteners")
        return {"place": ChannelState({"layouts": layouts, "fold": items}, {"whiteners": whiteners})}
    if not folder.exists(f"lessons/{key}"):
        return {}
    names = "views", "lock", "seen", "passed", "moved", "moved_anywhere", "stills", "still_views", "still_counts"
    old = dict(zip(names, load_arrays(folder / "lessons" / key, *names), strict=True))
    folds = np.arange(len(old["seen"]))
    scene = {"views": old["views"], "min_correlation": old["lock"], "mirror": np.array([settings.mirror])}
    motion = ChannelState({"moved": old["moved"], "moved_anywhere": old["moved_anywhere"], "fold": folds}, {})
    medians = {"medians": old["stills"], "views": old["still_views"], "fold": folds.repeat(old["still_counts"])}
    return {
        "scene": ChannelState({"seen": old["seen"], "fold": folds}, scene),
        "speed": motion,
        "direction": motion,
        "place": ChannelState({"passed": old["passed"], "fold": folds}, {}),
        "still": ChannelState(medians, {}),
    }


def upgrade(kind: str, version: int, content: Any, folder: Folder) -> Any:
    content = msgspec.convert(content, dict[str, Any])
    return (_upgrade_state if kind == Contents.KIND else _upgrade_reference)(version, content, folder)
