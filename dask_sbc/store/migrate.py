"""Reading stores of earlier format versions, so that the other modules know only the present one.

A store is upgraded in memory each time it is opened, so a read-only store opens too. Its next commit writes the
manifest in the present format. Arrays and row segments are never rewritten: the manifest records which layout they
have, and they are converted as they are read.
"""

import json
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import msgspec
import numpy as np
from numpy.lib.recfunctions import require_fields

from dask_sbc.composition.gather import REGION
from dask_sbc.detection.base import ChannelState, concatenate
from dask_sbc.detection.channels.layout import with_margins
from dask_sbc.detection.channels.speed import ANY_VIEW
from dask_sbc.detection.channels.still import in_bytes
from dask_sbc.detection.folds import Folds
from dask_sbc.detection.observation import Observation
from dask_sbc.detection.restless import AREAS
from dask_sbc.detection.schedule import SamplingSchedule
from dask_sbc.detection.tails import ExponentialTail
from dask_sbc.errors import SbcError, blaming
from dask_sbc.store.arrays import StoredArray, children, load_arrays, write_groups
from dask_sbc.store.contents import Contents, IndexedItem, ObservationRecord, ShardRecord
from dask_sbc.store.event_ids import with_ids
from dask_sbc.store.extents import Event
from dask_sbc.store.folder import Folder
from dask_sbc.store.identity import KnownFile
from dask_sbc.store.manifest import version_of
from dask_sbc.store.packs import MAPS, ItemFiles
from dask_sbc.store.records import Item, Key, Settings
from dask_sbc.store.rows import Rows

FORMAT_2_CAUSES = (
    *("composition", "speed", "direction", "place", "still"),
    *("covered", "frozen", "defocused", "moved"),
    *("composition", "pretrained", "place"),
)
"""What the stored cause numbers of format 2 stand for: the channels of video, camera faults, and those of pictures."""


def upgrade(kind: str, version: int, content: Any, folder: Folder) -> Any:
    """Convert a manifest's JSON content from an earlier version to the present schema, or to an instance of it."""
    with _blaming(folder):
        if kind in ("corpus", "reference", "results"):
            _add_failed_urls(content)
        if kind == "results":
            _upgrade_results(content, folder)
        if kind == "reference":
            return _upgrade_reference(content, folder)
        if kind == "reference state":
            return _upgrade_state(version, content)
    return content


def upgrade_rows(schema: str, rows: list[str], folder: Folder) -> list[str]:
    """Convert the JSON rows of a segment that `upgrade` has marked with an earlier `schema`."""
    with _blaming(folder):
        convert = {"results 2": _upgrade_result_row}[schema]
        return [json.dumps(convert(json.loads(row))) for row in rows]


def prepare_commit(store: Folder) -> None:
    """Write what a store needs before its first commit in the present format: format 1 lacks the zarr groups."""
    if version_of(store) == 1:
        for kind in "items", "models", "shards":
            for key in children(store / kind):
                if "." not in key:  # a stray file
                    write_groups(store / kind / key)


class WindowFiles(ItemFiles):
    """A scored item of format 1, which has an array for each map, and an .npz file of tables for each window."""

    def read_map(self, name: str, start: int, stop: int) -> np.ndarray:
        depth = min(self.settings.block[0], self.grid[0])
        return StoredArray(self.folder / name, self.grid, np.dtype(MAPS[name]), depth)[start:stop]

    def read_steps(self, windows: range) -> np.ndarray:
        return np.concatenate([self._table("steps", number) for number in windows])

    def read_regions(self, windows: range) -> Iterator[np.ndarray]:
        return (require_fields(self._table("regions", number), REGION) for number in windows)  # adds `turn`, as 0

    def _table(self, name: str, window: int) -> np.ndarray:
        return self.folder.read_tables(f"{self.edges[window]}.npz", name)[0]


def _add_failed_urls(content: Any) -> None:
    """Format 1 has the URL of a failed item only at the start of its message."""
    urls = content.setdefault("failed_urls", {})
    for name, message in content.get("failed", {}).items():
        parent, found, _ = message.partition(f"/{name}: ")
        if found:
            urls.setdefault(name, f"{parent}/{name}")


def _upgrade_results(content: Any, folder: Folder) -> None:
    forgotten = Rows[Any].from_stored(folder, dict[str, Any], content.pop("forgotten", {}))
    tombstones = [KnownFile.tombstone(name, **mark) for name, mark in forgotten.items()]
    content["files"] = {known.key: msgspec.to_builtins(known) for known in tombstones}
    for scoring in content.get("scorings", {}).values():
        scoring["outliers"] = sorted(scoring.get("outliers", {}).items(), key=lambda outlier: -outlier[1])
        if str(scoring.get("reference")).endswith("/reference"):  # `score` fitted it into the results
            scoring["beside"] = "reference"
    table = content.get("scored", {})
    tail, segments = table[:2] if isinstance(table, list) else (table, [])
    for row in tail.values():
        _upgrade_result_row(row)
    for segment in segments:
        segment["schema"] = "results 2"


def _upgrade_result_row(row: Any) -> Any:
    """Upgrade a row of format 1 or 2 in place, and return it. A deleted row is None."""
    if row is None:
        return None
    row.setdefault("threshold", None)
    if row.get("packed"):
        pack = row["packed"]["pack"]
        pack[6] = FORMAT_2_CAUSES if pack[6] else ()  # it was a flag
    else:  # the item has a folder of its own, which is read as a pack of layout 1
        row["packed"] = {"pack": [row["key"], row["grid"], 1, 1, 1, 1, (), 1]}
    events = msgspec.convert(row.get("events") or [], list[Event])
    if not all(event.id for event in events):
        row["events"] = with_ids(events, msgspec.convert(row["item"], Item))
        row["has_news"] = True
    return row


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


def _upgrade_state(version: int, content: dict[str, Any]) -> Any:
    """Version 1 names neither its descriptor nor its channels. The channel `direction` has gone."""
    stored = content["settings"]
    features = stored.get("features") or ("video" if stored.get("temporal") else "image")
    channels = [name for name in stored.get("channels", ["composition"]) if name != "direction"]
    content = content | {"settings": stored | {"features": features, "channels": channels}}
    if version >= 3:
        return content
    listed = msgspec.convert(content, _ListedState)
    empty = Contents(listed.settings, listed.model, pretrained=listed.pretrained)
    contents = empty.extended([(item, None) for item in listed.items], listed.shards)
    for name, observation in zip(list(contents.members), listed.observations, strict=False):
        contents.members[name] = msgspec.structs.replace(contents.members[name], observation=observation)
    return contents


class _Reference2(msgspec.Struct):
    """What differs in a reference's manifest of version 2: tails by position, and an excerpt's causes as bits."""

    scales: tuple[list[tuple[float, float, float]], list[float]] | None = None
    balance: tuple[list[ExponentialTail], float, bool] | None = None
    accepted: dict[str, Key] = {}
    later: tuple[int, int] = (0, 0)


def _upgrade_reference(content: dict[str, Any], folder: Folder) -> Any:
    old, fusion = msgspec.convert(content, _Reference2), None
    if old.scales:
        tails = [ExponentialTail(level, per_bit / math.log(2), 2**-bits, 10) for level, bits, per_bit in old.scales[0]]
        # The composition's second map gets a tail that nothing reaches, and that of `direction` goes.
        tails[1:3] = ExponentialTail(1e12, 1.0, 1.0, 10), tails[1]
        channels = "composition", "speed", "place", "still"
        fusion = {"type": "video", "channels": channels, "tails": tails, "fault_limits": old.scales[1]}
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
    return content | {"fusion": fusion, "accepted": accepted, "appended": old.later[0], "max_size": 0}


def channel_states(folder: Folder, key: str) -> dict[str, ChannelState]:
    """What format 2 keeps in `places` for pictures and in `lessons` for video, or nothing if there is no such group."""
    if folder.exists(f"places/{key}"):
        layouts, items, whiteners = load_arrays(folder / "places" / key, "layouts", "items", "whiteners")
        return {"place": ChannelState({"layouts": layouts, "fold": items}, {"whiteners": whiteners})}
    if not folder.exists(f"lessons/{key}"):
        return {}
    names = "views", "lock", "seen", "passed", "moved", "moved_anywhere", "stills", "still_views", "still_counts"
    old = dict(zip(names, load_arrays(folder / "lessons" / key, *names), strict=True))
    count, views = old["seen"].shape[:2]
    labels = {"fold": np.arange(count).repeat(views), "view": np.tile(np.arange(views), count)}
    rows = {name: old[name].reshape(count * views, *old[name].shape[2:]) for name in ("seen", "passed", "moved")}
    anywhere = np.zeros_like(old["moved"][:, 0].sum(axis=3))  # the counts by direction are added up
    anywhere[:, 0, 0] = old["moved_anywhere"].sum(axis=1)
    moved = [labels | {"moved": rows["moved"].sum(axis=3)}]
    moved.append({"fold": np.arange(count), "view": np.full(count, ANY_VIEW), "moved": anywhere})
    folds = Folds(np.ones(count, np.int64), np.zeros(count, np.int64), np.ones(count, np.bool_))
    seen = {name: values[rows["seen"].any(axis=(1, 2))] for name, values in (labels | {"seen": rows["seen"]}).items()}
    medians = {"medians": in_bytes(old["stills"]), "view": old["still_views"]}
    return {
        "scene": ChannelState(seen, {"views": old["views"], "min_correlation": old["lock"], **folds._asdict()}),
        "speed": ChannelState(concatenate(moved), {}),
        "place": ChannelState(labels | {"passed": rows["passed"]}, {}),
        "still": ChannelState(medians | {"fold": np.arange(count).repeat(old["still_counts"])}, {}),
    }


def upgrade_channels(states: dict[str, ChannelState]) -> dict[str, ChannelState]:
    """Fill in the rows that format 2 and the first references of format 3 lack."""
    if "scene" in states and (rows := states["scene"].rows):
        rows.setdefault("near", np.ones_like(rows["view"], np.int32))
    if "peaks" in states:
        (rows := states["peaks"].rows).setdefault("empty", 0 * rows["steps"])
        rows.setdefault("areas", np.zeros((len(rows["steps"]), 2, AREAS, AREAS), np.float32))
    return states


def used_by_reference(state: str, contents: Contents) -> dict[str, set[str]]:
    """The keys in use in the folders that a reference of format 2 has in place of `channels`."""
    members = () if contents.channels else contents.members.values()
    observations = {one.observation.key for one in members if one.observation}
    return {"observations": observations, "lessons": set() if contents.channels else {state}, "places": {state}}


def stored_observation(folder: Folder, member: IndexedItem, settings: Settings) -> Observation:
    """What a reference of format 2 has observed of an item. Its arrays are read as they are sliced."""
    if member.observation is None:
        raise SbcError(f"{folder}: is damaged: it lacks the observation of {member.item.name}")
    key, frames, cuts = member.observation
    velocities, snapshots = (StoredArray.open(folder / f"observations/{key}/{n}") for n in ("velocities", "snapshots"))
    return Observation(SamplingSchedule(settings.fps, frames, cuts), 0, velocities, 0, snapshots, {}, {})


def _blaming(folder: Folder) -> AbstractContextManager[None]:
    """The JSON is validated only after it is upgraded, so it may have any structure here."""
    return blaming(
        folder, "be read, it is damaged", ValueError, LookupError, ArithmeticError, TypeError, AttributeError
    )
