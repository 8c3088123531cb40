"""`evaluate`: compare results with labels and masks, over items, frames and pixels."""

import logging
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from itertools import compress
from numbers import Real

import numpy as np

from dask_sbc.batching import up_to
from dask_sbc.cluster.run import running
from dask_sbc.cluster.tasks import each
from dask_sbc.detection.accuracy import PixelHistogram, PixelMetrics, ThresholdMetrics, threshold_metrics
from dask_sbc.errors import SbcError, attempt, counted, listed
from dask_sbc.flows.labels import (
    ANOMALOUS,
    IGNORE,
    LEFT_OUT,
    ItemMatcher,
    Label,
    Labels,
    folder_labels,
    frame_truth,
    given_labels,
    item_kind,
)
from dask_sbc.media.images import open_image, page_numbers
from dask_sbc.media.listing import IMAGE_SUFFIXES, list_entries
from dask_sbc.media.masks import read_pages
from dask_sbc.media.source import Location
from dask_sbc.store.evaluation import EVALUATION, GOOD, Evaluation, check_own_evaluation, scores_key, write_evaluation
from dask_sbc.store.extents import frame_scores, upsample_map
from dask_sbc.store.folder import Folder
from dask_sbc.store.identity import is_replaced
from dask_sbc.store.manifest import read_manifest
from dask_sbc.store.packs import ItemFiles
from dask_sbc.store.records import Item
from dask_sbc.store.result_rows import ResultRow, with_files
from dask_sbc.store.results import Results, cameras_in, folder_of
from dask_sbc.store.results_manifest import ResultsManifest

logger = logging.getLogger(__name__)
_TASK_PIXELS = 2_000_000
_MASK_SUFFIX = re.compile(r"[-_.](mask|gt|label)$", re.IGNORECASE)
_JPEG = (".jpg", ".jpeg", ".jpe", ".jfif")


def evaluate(
    results: Results | Location,
    *,
    labels: Labels | None = None,
    masks: Location | None = None,
    recall: float | None = None,
    output: Location | None = None,
) -> Evaluation:
    """Compare results with labels, and find the threshold that suits them.

    The metrics are also kept in the results, and the next report draws their curves.

    Parameters
    ----------
    results : Results, path or URL
        What `score` returned, or its `output`.
    labels : path, URL, DataFrame or mapping, optional
        A table with the columns item and label, where "good" or 0 is normal. For video it may give anomalous spans
        as start_frame and end_frame, or start_seconds and end_seconds. A mapping takes item names to labels, or
        to arrays that hold 0, 1 or -1 (left out) for each frame. By default items in a folder `good` are normal and
        those in other folders anomalous. With no such folder, an item is anomalous if its mask marks anything.
    masks : path or URL, optional
        A folder of pictures that are black except at defects, named like the items, with or without `_mask`.
        An item with several masks has them in a folder of its name.
    recall : float, optional
        Also find the highest threshold that flags this fraction of the anomalous items or frames.
    output : path or URL, optional
        A JSON file to write the metrics to.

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
        raise SbcError(f"--recall must be a fraction above 0 and up to 1, such as 0.95, not {recall}")
    recall = None if recall is None else float(recall)
    folder = folder_of(results)
    if cameras := cameras_in(folder):
        raise SbcError(f"{folder}: holds the results of several cameras; name one, such as {folder / cameras[0]}")
    manifest = read_manifest(folder, ResultsManifest)
    scored = {name: row for name, row in manifest.scored.items() if not is_replaced(name)}
    _warn_left_out([*filter(is_replaced, manifest.scored)], "whose file was overwritten")
    if not scored:
        raise SbcError(f"{folder}: holds no scored item")
    if output is not None:
        check_own_evaluation(Folder.at(output))
    urls = dict.fromkeys(manifest.failed, "") | {name: row.item.source.url for name, row in scored.items()}
    by_item = folder_labels(urls) if labels is None else given_labels(labels, urls)
    if not by_item and masks is None:
        raise SbcError(f"{folder}: no item lies in a folder named good, so there are no labels; give --labels")
    kinds, pixels = {name: item_kind(by_item[name]) for name in scored if name in by_item}, None
    if masks is not None:
        if clip := next((name for name, row in scored.items() if row.item.frames > 1), None):
            raise SbcError(f"--masks is for pictures, and {clip} is a clip; give its anomalous spans with --labels")
        mask_urls = _find_masks(Folder.at(masks), urls, kinds)
        if not by_item:
            kinds = {name: ANOMALOUS if name in mask_urls else GOOD for name in scored}
        pixels, marked = _pixel_metrics(folder, scored, kinds, mask_urls)
        if pixels is None:
            logger.warning("%s: the masks' pixels are all of one class, so there are no metrics over pixels", masks)
        if not by_item:  # an empty mask marks no defect
            kinds = {name: ANOMALOUS if name in marked else GOOD for name in scored}
    unlabelled = [name for name in scored if name not in kinds]
    kinds = {name: kind for name, kind in kinds.items() if kind != IGNORE}
    labelled = {name: scored[name] for name in kinds}
    items, frames = _item_metrics(labelled, kinds, recall), _frame_metrics(folder, labelled, by_item, recall)
    if items is None:
        words = listed(sorted(map(repr, set(kinds.values()))))
        cause = f"the items are of one class only, labelled {words}" if kinds else "no scored item has a label"
        cause += f", and {counted(len(unlabelled), 'item')} without a label" * bool(kinds and unlabelled)
        if frames is None and pixels is None:
            raise SbcError(f"{folder}: {cause}; the metrics need both 'good' and anomalous items")
        logger.warning("%s, so there are no metrics over whole items", cause)
    _warn_left_out(unlabelled, "without a label")
    _warn_left_out(sorted(manifest.failed.keys() - scored), "that could not be scored")
    if manifest.rules.rules:
        logger.warning("the rules count only in the items' current table; all else is of the scores without them")
    if len({row.scoring for row in labelled.values()}) > 1:
        logger.warning("the items were scored against different references, so one threshold may not suit them all")
    for level in filter(None, (items, frames)):
        if recall and level.at_recall and level.at_recall.recall < recall:
            logger.warning("no threshold reaches a recall above %.3f: the rest score 0", level.at_recall.recall)

    evaluation = Evaluation(items, frames, pixels, kinds, recall, scores_key(manifest, kinds))
    if output is not None:
        write_evaluation(Folder.at(output), evaluation)
    try:
        write_evaluation(folder / EVALUATION, evaluation)
    except SbcError as error:  # read-only results can still be evaluated
        logger.warning("the report will not show these metrics: %s", error)
    return evaluation


def _warn_left_out(names: list[str], why: str) -> None:
    if names:
        logger.warning("left out %s %s: %s", counted(len(names), "item"), why, listed(names))


def _item_metrics(
    scored: Mapping[str, ResultRow], kinds: Mapping[str, str], recall: float | None
) -> ThresholdMetrics | None:
    truth = np.array([kinds[name] != GOOD for name in scored], np.bool_)
    scores, thresholds = np.array([(row.score, row.threshold) for row in scored.values()], np.float64).reshape(-1, 2).T
    ruled = np.array([row.flagged for row in scored.values()]) if any(row.is_ruled for row in scored.values()) else None
    return threshold_metrics(truth, scores, thresholds, recall, lambda chosen: list(compress(scored, chosen)), ruled)


def _frame_metrics(
    results: Folder, scored: Mapping[str, ResultRow], labels: Mapping[str, list[Label]], recall: float | None
) -> ThresholdMetrics | None:
    """The metrics over the frames of all clips together, if any label has a span."""
    if not any(label.span for name in scored for label in labels.get(name, ())):
        return None
    truths, scores = {}, [np.zeros(0, np.float32)]
    for row, files in with_files(results, scored.values()):
        if (known := frame_truth(labels[row.item.name], row.item, files.steps)) is not None:
            truths[row.item.name] = known
            scores.append(frame_scores(files.steps, row.item.frames))
    _warn_left_out([name for name in scored if name not in truths], "from the metrics over frames, for lack of a span")
    truth = np.concatenate([np.zeros(0, np.int8), *truths.values()])
    used, lengths = truth != LEFT_OUT, [len(known) for known in truths.values()]

    def name_runs(chosen: np.ndarray) -> list[str]:
        among_all = np.zeros(len(truth), np.bool_)
        among_all[used] = chosen
        return [
            f"{name}:{start}-{stop - 1}"
            for name, part in zip(truths, np.split(among_all, np.cumsum(lengths)[:-1]), strict=True)
            for start, stop in np.flatnonzero(np.diff(part, prepend=False, append=False)).reshape(-1, 2)
        ]

    thresholds = np.array([scored[name].threshold for name in truths], np.float64).repeat(lengths)
    metrics = threshold_metrics(truth[used] == 1, np.concatenate(scores)[used], thresholds[used], recall, name_runs)
    if metrics is None:
        logger.warning("the labelled frames are all of one class, so there are no metrics over frames")
    return metrics


def _find_masks(folder: Folder, urls: Mapping[str, str], kinds: Mapping[str, str]) -> dict[str, list[str]]:
    """The URLs of each item's masks: one named like the item, or all in a folder that is.

    A name that fits both a good and an anomalous item means the anomalous one.
    """
    matcher, sources = ItemMatcher(urls), set(urls.values())
    masks: dict[str, list[str]] = defaultdict(list)
    unmatched = []
    for entry in list_entries(folder.url, None, IMAGE_SUFFIXES, with_exports=True):
        if entry.is_zarr or entry.url in sources:
            continue
        stem = posixpath.splitext(entry.name)[0]
        by_file = matcher.find(stem) or matcher.find(_MASK_SUFFIX.sub("", stem))
        names = by_file or matcher.find(posixpath.dirname(stem))
        names = [name for name in names if kinds.get(name) != GOOD] or names
        if len(names) > 1:
            raise SbcError(f"{entry.url}: may be the mask of {listed(names)}; put it in a folder named like the item's")
        if not names:
            unmatched.append(entry.name)
        elif by_file and names[0] in masks:
            raise SbcError(f"{names[0]}: has two masks, {masks[names[0]][0]} and {entry.url}; keep one")
        else:
            masks[names[0]].append(entry.url)
    if not masks:
        raise SbcError(f"{folder}: no mask matches an item, as {posixpath.splitext(min(urls))[0]}_mask.png would")
    if unmatched:
        logger.warning("%s: no item matches %s: %s", folder, counted(len(unmatched), "mask"), listed(unmatched))
    return dict(masks)


def _pixel_metrics(
    results: Folder, scored: Mapping[str, ResultRow], kinds: Mapping[str, str], masks: Mapping[str, list[str]]
) -> tuple[PixelMetrics | None, set[str]]:
    """Compare pictures with their masks on the workers. Also return the items whose masks mark anything."""
    used = [scored[name] for name, kind in kinds.items() if kind == GOOD or (kind != IGNORE and name in masks)]
    tasks = [(files, masks.get(row.item.name, [])) for row, files in with_files(results, used)]
    histogram, marked = PixelHistogram(), set()
    with running("evaluate", sees=[results.url, *next(iter(masks.values()))]) as run:
        work = each("pixels", partial(attempt, _count_pixels))
        batches = up_to(_TASK_PIXELS, lambda task: math.prod(task[0].item.size))
        compared = run.map("Comparing with masks", work, tasks, batches=batches, blame=lambda task: task[0].item.name)
        for (files, _), (bins, counts, shares) in compared:
            histogram.add(bins, counts, shares)
            if shares.any():
                marked.add(files.item.name)
            run.metrics.items_done += 1
    unmasked = [name for name, kind in kinds.items() if kind not in (GOOD, IGNORE) and name not in masks]
    _warn_left_out(unmasked, "from the metrics over pixels, for lack of a mask")
    if conflicts := sorted(name for name in marked if kinds[name] == GOOD):
        logger.warning("labelled good, but with a defect in the mask: %s", listed(conflicts))
    return histogram.metrics(), marked


def _count_pixels(task: tuple[ItemFiles, list[str]]) -> tuple[np.ndarray, ...]:
    """One picture's `PixelHistogram.count`. Without masks, all pixels are normal."""
    files, urls = task
    mask = np.zeros(files.item.size, np.bool_)
    for url in urls:
        mask |= _read_mask(url, files.item)
    return PixelHistogram.count(upsample_map(files.map("irregularity")[0], files.item.size, files.settings), mask)


def _read_mask(url: str, item: Item) -> np.ndarray:
    """Read a mask of the item's size. The header is checked first, since a small file may expand to gigabytes."""
    with open_image(url) as image:
        shape, pages = image.size[::-1], len(page_numbers(image))
    if pages > 1:
        raise SbcError(f"{url}: has {pages} pages, and a mask is one picture; put several masks in a folder")
    if sorted(shape) == sorted(item.size):  # EXIF may turn it
        mask: np.ndarray = read_pages(url, 127 if url.lower().endswith(_JPEG) else 0)[0]  # JPEG has faint ringing
        if (shape := mask.shape) == item.size:
            return mask
    raise SbcError(
        f"{url}: is {shape[1]}x{shape[0]}, and {item.name} is {item.size[1]}x{item.size[0]}; "
        "a mask must have its picture's size"
    )
