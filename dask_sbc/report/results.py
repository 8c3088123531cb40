"""`report`: the page of a results store."""

import posixpath
import shlex
import statistics
from collections.abc import Sequence, Set
from functools import partial

import msgspec

from dask_sbc.engine.sources import check_unchanged
from dask_sbc.errors import SbcError, attempt
from dask_sbc.media.source import Location
from dask_sbc.report.cameras import write_cameras_page
from dask_sbc.report.detail import item_view, outlier_view
from dask_sbc.report.moments import in_order
from dask_sbc.report.news import Listed
from dask_sbc.report.painting import Scale
from dask_sbc.report.site import Json, Maker, Site, check_top, view_key
from dask_sbc.store.evaluation import EVALUATION, GOOD, read_evaluation, scores_key
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of, read_manifest
from dask_sbc.store.result import Scored
from dask_sbc.store.results import Results, cameras_in, folder_of
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.state import State

_FEWEST = 50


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
    if top is not None:
        check_top(top)
    folder = folder_of(results)
    if cameras := cameras_in(folder):
        return write_cameras_page(folder, cameras, partial(_report, top=top))
    _report(folder, top)
    return folder.child("report.html")


def _report(folder: Folder, top: int | None) -> Json:
    """Write the report of one results store, and return the data of its page."""
    manifest = read_manifest(folder, ResultsManifest)
    site = Site(folder / "report.html", folder / "report")
    ranked = sorted(
        manifest.scored.values(),
        key=lambda scored: (not scored.flagged, -scored.score, scored.item.name),
    )
    thresholds = [scored.threshold for scored in ranked if scored.threshold is not None]
    scale = Scale.of([scored.score for scored in ranked], statistics.median_low(thresholds) if thresholds else None)
    evaluation = _evaluation(folder, manifest)
    labels = evaluation.pop("labels", {}) if evaluation else {}
    listed = Listed.after_earlier(folder / "report", (key for scored in ranked for key in _keys(scored, manifest)))
    rows = [_row(folder, scored, manifest, labels.get(scored.item.name), listed.new) for scored in ranked]
    wanted = _wanted(rows, top)
    makers: dict[str, Maker] = {}
    for row, scored in zip(rows, ranked, strict=True):
        gone = attempt(check_unchanged, scored.item) if site.has_shown(row["name"]) else None
        if gone:
            row["note"] = f"{gone}. Its pictures were made before that, and show what was scored."
        if gone or row["name"] in wanted:
            # Accepting an event, or learning its clock time, changes no picture.
            events = [event._replace(accepted=False, start_time="") for event in manifest.events_of(row["name"])]
            row["key"] = key = view_key(scored.folder_key, scored.item, events, scale)
            reference = manifest.scorings[scored.scoring].reference
            makers[key] = partial(item_view, folder, scored, events, reference, scale)
    rows += [
        {"name": name, "failed": _cause(name, manifest)}
        for name in sorted(manifest.failed)
        if name not in manifest.scored
    ]
    rows += _outliers(folder, manifest, _FEWEST if top is None else top, makers)
    site.make(makers, folder, {row["key"]: row["name"] for row in rows if "key" in row})
    data = {"rows": rows, "stops": scale.stops(), "thresholds": sorted(set(thresholds)), "evaluation": evaluation}
    site.publish("results.js", posixpath.basename(folder.url), data)
    listed.write(folder / "report")
    return data


def _wanted(rows: Sequence[Json], top: int | None) -> set[str]:
    """The names of the items that get pictures."""
    most = _FEWEST if top is None else top
    eventful = [row for row in rows if row["flagged"] or row["events"]] if top is None else []
    mistakes = [row for row in rows if row["mistake"]]
    return {row["name"] for row in (*rows[:most], *mistakes[:most], *eventful)}


def _keys(scored: Scored, manifest: ResultsManifest) -> list[str]:
    """What an item and its events are known by from one report to the next."""
    return [key_of(scored.item.name, scored.item.digest), *(event.id for event in manifest.events_of(scored.item.name))]


def _cause(name: str, manifest: ResultsManifest) -> str:
    """Why an item failed, without the path of its own file. A file within it keeps its own name."""
    cause = manifest.failed[name]
    url = manifest.url_of_failure(name)
    return cause.removeprefix(f"{url}: ").removeprefix(f"{url}/") if url else cause


def _outliers(folder: Folder, manifest: ResultsManifest, top: int, makers: dict[str, Maker]) -> list[Json]:
    """A row for each picture that stands out from the rest of its reference. Their views are added to `makers`."""
    rows: dict[str, Json] = {}
    for scoring, state in dict.fromkeys((scored.scoring, scored.state) for scored in manifest.scored.values()):
        if outliers := manifest.scorings[scoring].outliers:
            contents = State(folder, state).read()
            items = contents.named(list(outliers)[:top])
            for name, score in list(outliers.items())[:top]:
                makers[key := view_key(items[name], contents.settings)] = partial(
                    outlier_view, items[name], contents.settings
                )
                rows[name] = {"name": f"reference: {name}", "outlier": True, "score": score, "key": key}
    return list(rows.values())


def _evaluation(folder: Folder, manifest: ResultsManifest) -> Json | None:
    """The latest figures of `evaluate`, or a note on why they are not shown, or None if there are none."""
    if not folder.exists(EVALUATION):
        return None
    try:
        evaluation = read_evaluation(folder / EVALUATION)
    except SbcError as error:
        return {"note": f"{error}. Run evaluate again."}
    if evaluation.scores_key != scores_key(manifest, evaluation.labels):
        return {"note": "The scores have changed since they were evaluated. Run evaluate again."}
    return dict(msgspec.to_builtins(evaluation))


def _row(folder: Folder, scored: Scored, manifest: ResultsManifest, label: str | None, new: Set[str]) -> Json:
    name, reference = scored.item.name, manifest.scorings[scored.scoring].reference
    current = {event.id for event in scored.events or ()}
    events = [
        event._asdict() | {"number": number, "new": event.id in new, "current": event.id in current}
        for number, event in enumerate(in_order(manifest.events_of(name)), 1)
    ]
    return {
        "label": label,
        "mistake": label is not None and scored.threshold is not None and scored.flagged == (label == GOOD),
        "name": name,
        "failure": _cause(name, manifest) if name in manifest.failed else None,
        "score": round(scored.score, 3),
        "threshold": scored.threshold,
        "flagged": scored.flagged,
        "events": events,
        "unfinished": scored.events is None,
        "new": not new.isdisjoint(_keys(scored, manifest)),
        "video": scored.grid[0] > 1,
        "pauses": scored.item.pauses,
        "accept": [shlex.quote(folder.url), shlex.quote(reference)] if events and reference else None,
        "ges": [round(scored.lower), round(scored.upper)],
        "loss": scored.item.loss and f"This recording {scored.item.loss}.",
        "self": reference is None,
    }
