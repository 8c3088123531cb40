"""`report`: the page of a results store."""

import posixpath
import statistics
from functools import partial

import msgspec

from dask_sbc.engine.sources import check_unchanged
from dask_sbc.errors import SbcError
from dask_sbc.media.source import Location
from dask_sbc.report.detail import item_view, outlier_view
from dask_sbc.report.painting import Scale
from dask_sbc.report.site import Json, Maker, Site, check_top, view_key
from dask_sbc.store.contents import State
from dask_sbc.store.evaluation import EVALUATION, GOOD, read_evaluation, scores_key
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import read_manifest
from dask_sbc.store.result import Scored
from dask_sbc.store.results import Results, ResultsManifest


def write_report(results: Results | Location, *, top: int = 50) -> str:
    """Write `report.html` and the folder `report` into the results.

    The page opens offline, from disk. Pictures of an earlier run are reused if they are still up to date.

    Parameters
    ----------
    results : Results, path or URL
        What `score` returned, or its `output`.
    top : int
        How many items get pictures and clips: the flagged ones first, then by score. Every item is listed.
        After `evaluate`, as many misses and false alarms get them too.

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
    check_top(top)
    folder = Folder.at(results.url if isinstance(results, Results) else results)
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
    rows = [_row(scored, manifest, labels.get(scored.item.name)) for scored in ranked]
    mistakes = [number for number, row in enumerate(rows) if row["mistake"]]
    shown = [(rows[number], ranked[number]) for number in sorted({*range(len(rows))[:top], *mistakes[:top]})]
    makers: dict[str, Maker] = {}
    for row, scored in shown:
        row["key"] = key = view_key(scored, scale)
        makers[key] = partial(item_view, folder, scored, manifest.scorings[scored.scoring].reference, scale)
    outliers = _outliers(folder, manifest, top, makers)
    kept = site.make(makers, folder)
    for row, scored in shown:
        if row["key"] in kept:
            try:
                check_unchanged(scored.item)
            except SbcError as error:
                row["note"] = f"{error}. The pictures were made before that, and show what was scored."
    failed = [
        {"name": name, "failed": manifest.failed[name]} for name in sorted(manifest.failed.keys() - manifest.scored)
    ]
    data = {
        "rows": rows + failed + outliers,
        "top": len(rows[:top]),
        "stops": scale.stops(),
        "thresholds": sorted(set(thresholds)),
        "evaluation": evaluation,
    }
    return site.publish("results.js", posixpath.basename(folder.url), data)


def _outliers(folder: Folder, manifest: ResultsManifest, top: int, makers: dict[str, Maker]) -> list[Json]:
    """A row for each picture that stands out from the rest of its reference. Their views are added to `makers`."""
    rows: dict[str, Json] = {}
    for scoring, state in dict.fromkeys((scored.scoring, scored.state) for scored in manifest.scored.values()):
        if outliers := manifest.scorings[scoring].outliers:
            contents = State(folder, state).read()
            items = {item.name: item for item in contents.items}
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


def _row(scored: Scored, manifest: ResultsManifest, label: str | None) -> Json:
    return {
        "label": label,
        "mistake": label is not None and scored.threshold is not None and scored.flagged == (label == GOOD),
        "name": scored.item.name,
        "failure": manifest.failed.get(scored.item.name),
        "score": round(scored.score, 3),
        "threshold": scored.threshold,
        "flagged": scored.flagged,
        "events": None if scored.events is None else len(scored.events),
        "ges": [round(scored.lower), round(scored.upper)],
        "loss": scored.item.loss and f"This recording {scored.item.loss}.",
        "self": manifest.scorings[scored.scoring].reference is None,
    }
