"""`report`: the page of a results store, and the page of all cameras' events."""

import logging
import posixpath
import statistics
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from functools import cache, partial
from numbers import Integral
from typing import Any

import msgspec

from dask_sbc.cluster.connect import sharing_a_cluster
from dask_sbc.detection.events import MOVEMENT
from dask_sbc.engine.sources import check_readable
from dask_sbc.errors import SbcError, attempt
from dask_sbc.media.drawing import HeatScale
from dask_sbc.media.source import Location
from dask_sbc.media.timeline import source_seconds
from dask_sbc.report.item_view import chronological, contents_of, item_view, outlier_view, sensitivity_view
from dask_sbc.report.site import Json, Site, ViewMaker, check_own_page, read_rows, relative_url, write_page
from dask_sbc.store.contents import ReferenceState
from dask_sbc.store.evaluation import EVALUATION, GOOD, read_evaluation, scores_key
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of, read_manifest
from dask_sbc.store.reference import FittedReference
from dask_sbc.store.result_rows import ResultRow
from dask_sbc.store.results import Results, cameras_in, folder_of
from dask_sbc.store.results_manifest import STRONGEST_PARTS, ResultsManifest

logger = logging.getLogger(__name__)
_PAGE, _ASSETS, _LISTED_KEYS = "report.html", "report", "report/listed.json"
_DEFAULT_TOP = 50
_ITEM_FIELDS = ("key", "note", "self", "accept", "pauses", "video")
"""What an event's row on the page of all cameras takes from its item's row."""


class _ListedKeys(msgspec.Struct, frozen=True):
    """The keys of all items and events that a report lists, and of those that it marks as new."""

    known: frozenset[str]
    new: frozenset[str] = frozenset()


def write_report(results: Results | Location, *, top: int | None = None) -> str:
    """Write `report.html` and the folder `report` into the results.

    The page opens offline, from disk. Pictures of an earlier run are reused if they are still up to date.

    Parameters
    ----------
    results : Results, path or URL
        What `score` returned, or its `output`. For a folder that holds the results of several cameras, each gets
        its report, and the folder gets a page of all their events.
    top : int, optional
        How many items get pictures and clips: the flagged ones first, then by score. By default all that are flagged
        or have events, and at least 50. Every item is listed. After `evaluate`, as many misses and false alarms get
        pictures too. So do items that had them and whose sources have gone.

    Returns
    -------
    str
        The page's absolute path or URL.

    Examples
    --------
    >>> import numpy as np
    >>> import dask_sbc as sbc
    >>> a, b = np.random.default_rng(0).integers(0, 256, (2, 48, 64, 3), np.uint8)
    >>> results = sbc.score({"copy": a}, {"a": a, "b": b}, "results")
    >>> sbc.write_report(results).endswith("results/report.html")
    True
    """
    if top is not None and (not isinstance(top, Integral) or top < 0):
        raise SbcError(f"--top must be a whole number, 0 or more, not {top}")
    folder = folder_of(results)
    if cameras := cameras_in(folder):
        _write_cameras_page(folder, cameras, top)
    else:
        # The page of all cameras goes on showing the pictures that it was written with.
        rows = attempt(read_rows, folder.parent / _PAGE)
        _write_results_page(folder, top, [] if isinstance(rows, SbcError) else _keys_of_views(rows))
    return folder.child(_PAGE)


def _keys_of_views(rows: Sequence[Json]) -> list[Any]:
    return [one.get("key") for row in rows for one in (row, *row.get("parts", ()))]


def _write_cameras_page(parent: Folder, cameras: Sequence[str], top: int | None) -> None:
    """Write each camera's report, and a page that lists all their events, the latest first."""
    check_own_page(parent / _PAGE)
    links = {camera: relative_url(camera) for camera in cameras}
    events: list[Json] = []
    failures: list[Json] = []
    periods, zones, items, earlier = {}, set(), [], [row for row in read_rows(parent / _PAGE) if "events" in row]
    with sharing_a_cluster():
        for camera, link in links.items():
            of_camera, folder = {"camera": camera, "folder": link}, Folder(f"{parent.url}/{camera}")
            if isinstance(written := attempt(_write_results_page, folder, top, []), SbcError):
                logger.error("%s", written)
                failures.append(of_camera | {"name": camera, "failed": f"No report could be made. {written}"})
                continue
            rows, manifest = written
            periods[camera] = _scored_periods(manifest)
            zones.add(manifest.zone)
            items.append(list(manifest.scored))
            parts: dict[str, Json] = {}
            for row in rows:
                item = of_camera | {"name": f"{camera}/{row['name']}", "item": row["name"]}
                if cause := row.get("failed") or row.get("failure"):
                    failures.append(item | {"failed": cause})
                item |= {name: row[name] for name in _ITEM_FIELDS if name in row}
                for one in row.get("events") or ():
                    parts[one["id"]] = item | {"id": f"{camera}/{one['id']}", "events": [one]}
            heads = (part for part in parts.values() if not part["events"][0]["continues"])
            events += [head | {"parts": [parts[key] for key in head["events"][0]["later"]]} for head in heads]
    # An event is new if the previous page of all cameras lacked it, whatever its camera's own report says.
    # It stays new for as long as the items are the same.
    ids, edition = {row["id"] for row in events} if (parent / _PAGE).exists() else set(), key_of(items)
    new = ids - {row["id"] for row in earlier} or {
        row["id"] for row in earlier if row["events"][0].get("new") == edition
    }
    for row in events:
        row["events"][0]["new"] = row["id"] in new and edition
    # The sort is stable, so events without a clock time stay in the order of their names and seconds.
    events.sort(key=lambda row: (row["name"], row["events"][0]["start_seconds"]))
    events.sort(key=lambda row: row["events"][0]["start_time"], reverse=True)
    zone = zones.pop() if len(zones) == 1 else None
    data = {"rows": events + failures, "cameras": links, "periods": periods, "zone": zone}
    write_page(parent / _PAGE, "cameras.js", posixpath.basename(parent.url), data)


def _scored_periods(manifest: ResultsManifest) -> list[list[int]]:
    """From when until when footage was scored, in milliseconds since 1970. Gaps of a few frames do not count."""
    spans, periods = [], list[list[int]]()
    for row in manifest.scored.values():
        if row.start_time:
            item, began = row.item, row.start_time.timestamp()
            edges = [0.0, *(pause.at for pause in item.pauses), item.footage_seconds]
            starts, ends = source_seconds(edges[:-1], item.pauses), source_seconds(edges[1:], item.pauses, is_end=True)
            slack = round(1000 * max(2.0, 2 * item.footage_seconds / item.frames))
            for start, end in zip(began + starts, began + ends, strict=True):
                spans.append((round(1000 * start), round(1000 * end), slack))
    for start, end, slack in sorted(spans):
        if periods and start <= periods[-1][1] + slack:
            periods[-1][1] = max(periods[-1][1], end)
        else:
            periods.append([start, end])
    return periods


def _write_results_page(folder: Folder, top: int | None, pinned: list[Any]) -> tuple[list[Json], ResultsManifest]:
    """Write the report of one results store, and return its rows. The views with the `pinned` keys stay."""
    manifest = read_manifest(folder, ResultsManifest)
    site = Site(folder / _PAGE, folder / _ASSETS)
    ranked = sorted(manifest.scored.values(), key=lambda scored: (not scored.flagged, -scored.score, scored.item.name))
    thresholds = [scored.threshold for scored in ranked if scored.threshold is not None]
    scale = HeatScale.of([scored.score for scored in ranked], statistics.median_low(thresholds) if thresholds else None)
    evaluation = _evaluation(folder, manifest)
    labels = evaluation.pop("labels", {}) if evaluation else {}
    listed = _listed_keys(folder, frozenset(key for scored in ranked for key in _keys(scored, manifest)))
    references = {key: scoring.reference_of(folder) for key, scoring in manifest.scorings.items()}
    rows = [_row(scored, manifest, labels.get(scored.item.name), listed.new) for scored in ranked]

    @cache
    def is_of_same_fit(state: str, reference: str) -> bool:
        fitted = attempt(FittedReference.read, Folder(reference))
        return not isinstance(fitted, SbcError) and fitted.contents.model == ReferenceState(folder, state).read().model

    limit = _DEFAULT_TOP if top is None else top
    alarms = [row for row in rows if row["flagged"] or row["events"]] if top is None else []
    mistakes = [row for row in rows if row["mistake"]]
    pictured = {row["name"] for row in (*rows[:limit], *mistakes[:limit], *alarms)}
    for row, scored in zip(rows, ranked, strict=True):
        name, reference = scored.item.name, references[scored.scoring]
        had_view = site.has_view_of(name, scored.item.digest)
        gone = attempt(check_readable, scored.item) if row["events"] or had_view else None
        if reference and row["events"]:
            row["accept"] = [folder.url, reference, posixpath.relpath(reference, folder.url)]
            can_accept = not gone and is_of_same_fit(scored.state, reference)
            for event in row["events"]:
                event["acceptable"] = can_accept and not event["fault"] and event["kind"] != MOVEMENT.name
        if gone and had_view:
            row["note"] = f"{gone}. Its pictures were made before that, and show what was scored."
        if (gone and had_view) or name in pictured:
            # Accepting an event, or learning its clock time, changes no picture.
            events = [event._replace(accepted=False, start_time="") for event in manifest.events_of(name)]
            maker: ViewMaker = partial(item_view, folder, scored, events, reference, scale)
            row["key"] = site.add_view(maker, (scored.folder_key, scored.item, events, scale), name, scored.item.digest)
    for name in sorted(manifest.failed.keys() - manifest.scored.keys()):
        rows.append({"name": name, "failed": _failure(name, manifest)})
    for row, maker, inputs in _reference_rows(folder, manifest, limit):
        # The sensitivity map lies on a scored item's frame, which must not outlast that item.
        rows.append(row | {"key": site.add_view(maker, inputs, "" if "catches" in row else row["name"])})

    data = {"rows": rows, "stops": scale.stops(), "thresholds": sorted(set(thresholds)), "evaluation": evaluation}
    about = {"camera": manifest.camera, "zone": manifest.zone, "ruled": bool(manifest.rules.rules)}
    site.publish("results.js", posixpath.basename(folder.url), data | about, folder, pinned)
    folder.write(_LISTED_KEYS, msgspec.json.encode(listed, order="sorted"))
    return rows, manifest


def _keys(scored: ResultRow, manifest: ResultsManifest) -> list[str]:
    """The keys that identify an item and its events from one report to the next."""
    return [scored.item.digest, *(event.id for event in manifest.events_of(scored.item.name))]


def _listed_keys(folder: Folder, keys: frozenset[str]) -> _ListedKeys:
    """Mark as new the keys that the previous report lacked, or if there are none, those that it marked itself."""
    if folder.exists(_LISTED_KEYS):
        with suppress(msgspec.DecodeError):
            previous = msgspec.json.decode(folder.read(_LISTED_KEYS), type=_ListedKeys)
            return _ListedKeys(keys, keys - previous.known or keys & previous.new)
    return _ListedKeys(keys)


def _failure(name: str, manifest: ResultsManifest) -> str:
    """Why an item failed, without the item's own path. A file inside it, such as a frame, keeps its name."""
    cause, url = manifest.failed[name], manifest.failed_urls.get(name)
    return cause.removeprefix(f"{url}: ").removeprefix(f"{url}/") if url else cause


def _reference_rows(folder: Folder, manifest: ResultsManifest, limit: int) -> Iterable[tuple[Json, ViewMaker, Any]]:
    """The row, view maker and inputs of each outlier of the references, and of the latest one's sensitivity map."""
    found: dict[str, tuple[Json, ViewMaker, Any]] = {}
    latest = {scored.scoring: scored for scored in sorted(manifest.scored.values(), key=lambda row: row.item.name)}
    for scoring, scored in ((manifest.scorings[key], scored) for key, scored in latest.items()):
        if not (scoring.outliers[:limit] or scoring.catches):
            continue
        contents = contents_of(folder, scored.state, scoring.reference_of(folder))
        settings, items = contents.settings, contents.named(one.item for one in scoring.outliers[:limit])
        if scoring.catches and limit:
            row: Json = {"name": "reference: what it would catch", "catches": scoring.catches}
            found[""] = row, partial(sensitivity_view, scored.item, settings), (scored.item, settings)
        for one in scoring.outliers[:limit]:
            row = {"name": f"reference: {one.place}", "outlier": True, "score": one.score, "video": settings.temporal}
            maker = partial(outlier_view, items[one.item], one, settings)
            found[one.place] = row, maker, (items[one.item], one[2:], settings)
    return found.values()


def _evaluation(folder: Folder, manifest: ResultsManifest) -> Json | None:
    """The latest metrics of `evaluate`, or a note on why they are not shown, or None if there are none."""
    if not folder.exists(EVALUATION):
        return None
    try:
        evaluation = read_evaluation(folder / EVALUATION)
    except SbcError as error:
        return {"note": f"{error}. Run evaluate again."}
    if evaluation.scores_key != scores_key(manifest, evaluation.labels):
        return {"note": "The scores have changed since they were evaluated. Run evaluate again."}
    return dict(msgspec.to_builtins(evaluation))


def _row(scored: ResultRow, manifest: ResultsManifest, label: str | None, new: Set[str]) -> Json:
    """A scored item's row in the list. `label` is its label in `evaluate`, and `new` has the keys to mark as new."""
    name, reference = scored.item.name, manifest.scorings[scored.scoring].reference
    current = {event.id for event in scored.events or ()}
    events = [event._asdict() for event in chronological(manifest.events_of(name))]
    for number, event in enumerate(events, 1):
        key = event["id"]
        event.update(number=number, new=key in new, current=key in current, continues=scored.continues.get(key))
        event["lasts"] = scored.ends.get(key, event["end_seconds"]) - event["start_seconds"]
        later = manifest.parts_after(key)[:STRONGEST_PARTS] if key in scored.ends else []
        event["later"] = [part.id for _, part in sorted(later, key=lambda pair: pair[1].start_time)]
        event["highest"] = scored.peaks.get(key, event["peak_score"])
    return {
        "label": label,
        "mistake": label is not None and scored.threshold is not None and scored.flagged == (label == GOOD),
        "name": name,
        "failure": _failure(name, manifest) if name in manifest.failed else None,
        "score": round(scored.score, 3),
        "threshold": scored.threshold,
        "flagged": scored.flagged,
        "events": events,
        "unfinished": scored.events is None,
        "new": not new.isdisjoint(_keys(scored, manifest)),
        "video": scored.grid[0] > 1,
        "pauses": scored.item.pauses,
        "ges": [round(scored.lower), round(scored.upper)],
        "loss": scored.item.loss and f"This recording {scored.item.loss}.",
        "self": reference is None,
    }
