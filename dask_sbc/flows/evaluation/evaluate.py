"""`evaluate`: how well results agree with what is known of their items."""

import logging
from collections.abc import Mapping
from itertools import compress
from numbers import Real

import numpy as np

from dask_sbc.detection.accuracy import Figures, PixelFigures, figures, has_both_classes
from dask_sbc.errors import SbcError, counted
from dask_sbc.flows.evaluation.labels import LEFT_OUT, Labels, folder_labels, frame_truth, given_labels, item_kind
from dask_sbc.flows.evaluation.pixels import compare_pixels, find_masks
from dask_sbc.flows.evaluation.table import ANOMALOUS, IGNORE, Row
from dask_sbc.media.source import Location
from dask_sbc.store.evaluation import (
    EVALUATION,
    GOOD,
    Evaluation,
    check_own_figures,
    listed,
    scores_key,
    write_evaluation,
)
from dask_sbc.store.extents import frame_scores
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import read_manifest
from dask_sbc.store.result import Scored
from dask_sbc.store.results import Results, folder_of
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.state import settings_by_state

logger = logging.getLogger(__name__)


def evaluate(
    results: Results | Location,
    *,
    labels: Labels | None = None,
    masks: Location | None = None,
    recall: float | None = None,
    output: Location | None = None,
) -> Evaluation:
    """Compare results with labels, and find the threshold that suits them.

    The figures are also kept in the results, and the next report draws their curves.

    Parameters
    ----------
    results : Results, path or URL
        What `score` returned, or its `output`.
    labels : path, URL, DataFrame or mapping, optional
        A table with the columns item and label, where "good" or 0 is normal. For video it may give anomalous spans
        as start_frame and end_frame, or start_seconds and end_seconds. A mapping leads from item names to labels, or
        to arrays that hold 0, 1 or -1 (left out) for each frame. By default items in a folder `good` are normal and
        those in other folders anomalous. With no such folder, the masks tell.
    masks : path or URL, optional
        A folder of pictures that are black except at defects, named like the items, with or without `_mask`.
    recall : float, optional
        Also find the highest threshold that flags this share of the anomalous.
    output : path or URL, optional
        A JSON file to write the figures to.

    Returns
    -------
    Evaluation
        Its `items`, `frames` and `pixels` each have `auroc` and `average_precision`, or are None. The first two also
        have the confusion tables `current`, `best_f1` and `at_recall`, each with its `threshold`, `misses` and
        `false_alarms`.

    Examples
    --------
    >>> import dask_sbc as sbc
    >>> from skimage import data
    >>> tile, brick = data.gravel()[:64, :64], data.brick()[:64, :64]
    >>> results = sbc.score({"good/tile": tile, "wrong/brick": brick}, {"tile": tile}, "scored")
    >>> items = sbc.evaluate(results).items
    >>> items.auroc, items.best_f1.misses
    (1.0, [])
    >>> results["good/tile"].score < items.best_f1.threshold < results["wrong/brick"].score
    True
    """
    if recall is not None and not (isinstance(recall, Real) and 0 < recall <= 1):
        raise SbcError(f"--recall must be a share above 0 and up to 1, such as 0.95, not {recall}")
    recall = None if recall is None else float(recall)
    folder = folder_of(results)
    manifest = read_manifest(folder, ResultsManifest)
    scored = dict(manifest.scored.items())
    if not scored:
        raise SbcError(f"{folder}: holds no scored item")
    if output is not None:
        check_own_figures(Folder.at(output))
    urls = dict.fromkeys(manifest.failed, "") | {name: row.item.source.url for name, row in scored.items()}
    rows = folder_labels(urls) if labels is None else given_labels(labels, urls)
    if not rows and masks is None:
        raise SbcError(f"{folder}: no item lies in a folder named good, so nothing tells the labels; give --labels")
    kinds = {name: item_kind(rows[name]) for name in scored if name in rows}
    pixels = None
    if masks is not None:
        pixels, marked = _pixel_figures(folder, scored, urls, kinds if rows else None, Folder.at(masks))
        kinds = kinds if rows else {name: ANOMALOUS if name in marked else GOOD for name in scored}
    unlabelled = [name for name in scored if name not in kinds]
    kinds = {name: kind for name, kind in kinds.items() if kind != IGNORE}
    counting = {name: scored[name] for name in kinds}
    items, frames = _item_figures(counting, kinds, recall), _frame_figures(folder, counting, rows, recall)
    if items is None:
        words = listed(sorted(map(repr, set(kinds.values()))))
        fact = f"the items are of one class only, labelled {words}" if kinds else "no scored item has a label"
        if frames is None and pixels is None:
            raise SbcError(f"{folder}: {fact}; the figures need both 'good' and anomalous items")
        logger.warning("%s, so there are no figures over whole items", fact)
    _warn_left_out(unlabelled, "for want of a label")
    _warn_left_out(sorted(manifest.failed.keys() - scored), "that could not be scored")
    evaluation = Evaluation(items, frames, pixels, kinds, recall, scores_key(manifest, kinds))
    _warn_of_thresholds(evaluation, counting)
    if output is not None:
        write_evaluation(Folder.at(output), evaluation)
    try:
        write_evaluation(folder / EVALUATION, evaluation)
    except SbcError as error:  # results that may only be read can still be evaluated
        logger.warning("the report will not show these figures: %s", error)
    return evaluation


def _item_figures(scored: Mapping[str, Scored], kinds: Mapping[str, str], recall: float | None) -> Figures | None:
    truth = np.array([kinds[name] != GOOD for name in scored], np.bool_)
    if not has_both_classes(truth):
        return None
    scores, thresholds = np.array([(row.score, row.threshold) for row in scored.values()], np.float64).T
    return figures(truth, scores, thresholds, recall, lambda chosen: list(compress(scored, chosen)))


def _frame_figures(
    folder: Folder, scored: Mapping[str, Scored], rows: Mapping[str, list[Row]], recall: float | None
) -> Figures | None:
    if not any(row.span for name in scored for row in rows.get(name, ())):
        return None
    settings = settings_by_state(folder, (row.state for row in scored.values()))
    truths, values = {}, []
    for name, row in scored.items():
        steps = row.files(folder, settings[row.state]).steps
        if (known := frame_truth(rows[name], row.item, steps)) is not None:
            truths[name] = known
            values.append(frame_scores(steps, row.item.frames))
    _warn_left_out([name for name in scored if name not in truths], "from the figures over frames, for want of a span")
    truth = np.concatenate([np.zeros(0, np.int8), *truths.values()])
    counts, lengths = truth != LEFT_OUT, [len(known) for known in truths.values()]
    if not has_both_classes(truth[counts]):
        logger.warning("the labelled frames are all of one class, so there are no figures over frames")
        return None

    def runs(chosen: np.ndarray) -> list[str]:
        among_all = np.zeros(len(truth), np.bool_)
        among_all[counts] = chosen
        return [
            f"{name}:{start}-{stop - 1}"
            for name, part in zip(truths, np.split(among_all, np.cumsum(lengths)[:-1]), strict=True)
            for start, stop in np.flatnonzero(np.diff(part, prepend=False, append=False)).reshape(-1, 2)
        ]

    thresholds = np.array([scored[name].threshold for name in truths], np.float64).repeat(lengths)
    return figures(truth[counts] == 1, np.concatenate(values)[counts], thresholds[counts], recall, runs)


def _pixel_figures(
    folder: Folder,
    scored: Mapping[str, Scored],
    urls: Mapping[str, str],
    kinds: Mapping[str, str] | None,
    masks: Folder,
) -> tuple[PixelFigures | None, set[str]]:
    """Also the items whose masks mark anything. Without `kinds`, a picture that has no mask has no defect."""
    if clip := next((name for name, row in scored.items() if row.item.frames > 1), None):
        raise SbcError(f"--masks is for pictures, and {clip} is a clip; give its anomalous spans with --labels")
    found = find_masks(masks, urls, kinds or {})
    kinds = dict.fromkeys(scored, GOOD) | dict.fromkeys(found.keys() & scored, ANOMALOUS) if kinds is None else kinds
    names = [name for name, kind in kinds.items() if kind == GOOD or (kind != IGNORE and name in found)]
    pixels, marked = compare_pixels(folder, [(scored[name], found.get(name)) for name in names])
    lacking = [name for name, kind in kinds.items() if kind not in (GOOD, IGNORE) and name not in found]
    _warn_left_out(lacking, "from the figures over pixels, for want of a mask")
    if odd := sorted(name for name in marked if kinds[name] == GOOD):
        logger.warning("labelled good, but with a defect in the mask: %s", listed(odd))
    if pixels is None:
        logger.warning("%s: the masks' pixels are all of one class, so there are no figures over pixels", masks)
    return pixels, marked


def _warn_left_out(names: list[str], why: str) -> None:
    if names:
        logger.warning("left out %s %s: %s", counted(len(names), "item"), why, listed(names))


def _warn_of_thresholds(evaluation: Evaluation, scored: Mapping[str, Scored]) -> None:
    if len({row.scoring for row in scored.values()}) > 1:
        logger.warning("the items were scored against different references, so one threshold may not suit them all")
    for level in filter(None, (evaluation.items, evaluation.frames)):
        if level.at_recall is not None and level.at_recall.recall < (evaluation.wanted_recall or 0):
            logger.warning("no threshold reaches a recall above %.3f: the rest score 0", level.at_recall.recall)
