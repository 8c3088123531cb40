"""How well scores tell the anomalous from the normal: curves, confusion tables, and thresholds to choose."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

_CURVE_STEP = 1 / 400
_DROPPED_BITS = 12
"""Of a float32. Pixels whose scores agree to one part in 2,048 count as tied."""
_STRIP = 2**20


class Confusion(msgspec.Struct, frozen=True):
    """What is flagged at a `threshold`, which is None if the items have different ones.

    `misses` and `false_alarms` name items, or runs of frames as "ITEM:FIRST-LAST".
    """

    threshold: float | None
    true_positives: int
    false_negatives: int
    false_positives: int
    true_negatives: int
    precision: float
    recall: float
    f1: float
    misses: list[str]
    false_alarms: list[str]


class Curves(msgspec.Struct, frozen=True):
    """The counts of both classes, and the figures that need no threshold.

    `roc` holds points (false-positive rate, recall), and `precision_recall` points (recall, precision). Both are
    thinned for drawing; the areas are those of the whole curves.
    """

    normal: int
    anomalous: int
    auroc: float
    average_precision: float
    roc: list[tuple[float, float]]
    precision_recall: list[tuple[float, float]]


class Figures(Curves, frozen=True):
    """Curves, and the tables at the results' own threshold, at that of the best F1, and at the wanted recall."""

    current: Confusion | None
    best_f1: Confusion
    at_recall: Confusion | None


class PixelFigures(Curves, frozen=True):
    """Curves over the pixels of all pictures together, and the mean of the pictures' own AUROCs."""

    mean_auroc: float | None


def curves(truth: np.ndarray, scores: np.ndarray, counts: np.ndarray | None = None) -> dict[str, Any]:
    """The fields of `Curves`. Each sample stands for `counts` equal ones, by default one."""
    from sklearn import metrics

    counts = np.ones(len(truth), np.int64) if counts is None else counts
    false_rate, true_rate, _ = metrics.roc_curve(truth, scores, sample_weight=counts)
    precision, recall, _ = metrics.precision_recall_curve(truth, scores, sample_weight=counts)
    return {
        "normal": int(counts[~truth].sum()),
        "anomalous": int(counts[truth].sum()),
        "auroc": float(metrics.auc(false_rate, true_rate)),
        "average_precision": float(metrics.average_precision_score(truth, scores, sample_weight=counts)),
        "roc": _thinned(false_rate, true_rate),
        "precision_recall": _thinned(recall[::-1], precision[::-1]),
    }


def figures(
    truth: np.ndarray,
    scores: np.ndarray,
    thresholds: np.ndarray,
    recall: float | None,
    names: Callable[[np.ndarray], list[str]],
) -> Figures:
    """All figures of samples (n,) of both classes.

    `thresholds` holds each sample's own, or NaN. `names` is given a boolean array, and names the samples in it.
    """
    from sklearn import metrics

    scores = scores.astype(np.float64)

    def table(threshold: float | None) -> Confusion:
        flagged = scores > (thresholds if threshold is None else threshold)
        (passed, false), (missed, caught) = metrics.confusion_matrix(truth, flagged).tolist()
        rates = metrics.precision_recall_fscore_support(truth, flagged, average="binary", zero_division=0)[:3]
        precision, found, f1 = map(float, rates)
        wrong = names(truth & ~flagged), names(flagged & ~truth)
        return Confusion(threshold, caught, missed, false, passed, precision, found, f1, *wrong)

    own = np.unique(thresholds)
    best, wanted = choose_thresholds(truth, scores, recall)
    return Figures(
        **curves(truth, scores),
        current=None if np.isnan(own).all() else table(float(own[0]) if len(own) == 1 else None),
        best_f1=table(best),
        at_recall=None if wanted is None else table(wanted),
    )


def choose_thresholds(truth: np.ndarray, scores: np.ndarray, recall: float | None) -> tuple[float, float | None]:
    """The highest threshold with the best F1, and the highest that reaches `recall` or comes closest to it.

    A threshold is above 0, so a score of 0 is never flagged.

    Examples
    --------
    >>> choose_thresholds(np.array([0, 1, 0, 0, 0, 1, 1], bool), np.array([1, 2, 3, 3.2, 4.1, 4.4, 9]), 1.0)
    (4.2, 1.5)
    """
    from sklearn.metrics import precision_recall_curve

    precisions, recalls, levels = precision_recall_curve(truth, scores)  # for flagging what is at a level or above
    usable = np.flatnonzero(levels > 0)[::-1]
    if not len(usable):
        return 1.0, None if recall is None else 1.0
    precisions, recalls = precisions[usable], recalls[usable]
    f1 = (2 * precisions * recalls / np.maximum(precisions + recalls, 1e-300)).round(12)

    def below(choice: np.intp) -> float:
        level = usable[choice]
        return _between(max(float(levels[level - 1]), 0.0) if level else 0.0, float(levels[level]))

    return below(f1.argmax()), None if recall is None else below(np.argmax(recalls >= min(recall, recalls[-1])))


def _between(low: float, high: float) -> float:
    """A short number near the middle, which `high` exceeds and `low` does not, also in the maps' single precision."""
    for digits in range(1, 10):
        short = float(f"{(low + high) / 2:.{digits}g}")
        if abs(short - (low + high) / 2) <= (high - low) / 4 and np.float32(short) < np.float32(high):
            return short
    return low


def _thinned(x: np.ndarray, y: np.ndarray) -> list[tuple[float, float]]:
    """The points at which a curve in the unit square has gone a visible step further, and its two ends."""
    travelled = np.cumsum(np.abs(np.diff(x)) + np.abs(np.diff(y))) // _CURVE_STEP
    kept = np.append(True, np.diff(travelled, prepend=0) > 0)
    kept[-1] = True
    return list(zip(x[kept].round(5).tolist(), y[kept].round(5).tolist(), strict=True))


class PixelCounts:
    """How many normal and anomalous pixels have each score. Its size does not grow with the number of pictures."""

    def __init__(self) -> None:
        self._counts = np.zeros(2 ** (33 - _DROPPED_BITS), np.int64)
        self._aurocs: list[float] = []

    @staticmethod
    def of(scores: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One picture's bins and their counts. A bin is a score's leading bits, and then the pixel's class."""
        bits, truth = np.ascontiguousarray(scores, np.float32).view(np.uint32).ravel(), mask.ravel()
        strips = [
            np.unique(bits[at : at + _STRIP] >> _DROPPED_BITS << 1 | truth[at : at + _STRIP], return_counts=True)
            for at in range(0, len(bits), _STRIP)
        ]
        bins, counts = map(np.concatenate, zip(*strips, strict=True))
        bins, places = np.unique(bins, return_inverse=True)
        return bins, np.bincount(places, counts).astype(np.int64)

    def add(self, bins: np.ndarray, counts: np.ndarray) -> None:
        from sklearn.metrics import roc_auc_score

        self._counts[bins] += counts
        truth, scores = _samples(bins)
        if has_both_classes(truth):
            self._aurocs.append(float(roc_auc_score(truth, scores, sample_weight=counts)))

    def figures(self) -> PixelFigures | None:
        """None if all pixels are of one class."""
        truth, scores = _samples(bins := np.flatnonzero(self._counts))
        if not has_both_classes(truth):
            return None
        mean = float(np.mean(sorted(self._aurocs))) if self._aurocs else None  # sorted: pictures come in any order
        return PixelFigures(**curves(truth, scores, self._counts[bins]), mean_auroc=mean)


def _samples(bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (bins & 1).astype(np.bool_), (bins.astype(np.uint32) >> 1 << _DROPPED_BITS).view(np.float32)


def has_both_classes(truth: np.ndarray) -> bool:
    return bool(truth.any() and not truth.all())
