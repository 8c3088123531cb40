"""Classification metrics of anomaly scores: ROC and precision-recall curves, confusion tables, and best thresholds."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from scipy import ndimage

_CURVE_STEP = 1 / 400
_DROPPED_BITS = 12  # of a float32, so pixels whose scores agree to one part in 2,048 share a bin
_PRO_LIMIT, _DEFECT_WEIGHT = 0.3, 2**36  # whole numbers add up alike in any order


class ConfusionTable(msgspec.Struct, frozen=True):
    """The confusion matrix and its rates at a `threshold`, which is None if the items have different ones.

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


class CurveMetrics(msgspec.Struct, frozen=True):
    """The counts of both classes, and the metrics that need no threshold.

    `roc` holds points (false-positive rate, recall), and `precision_recall` points (recall, precision). Both are
    simplified for drawing; the areas are those of the exact curves.
    """

    normal: int
    anomalous: int
    auroc: float
    average_precision: float
    roc: list[tuple[float, float]]
    precision_recall: list[tuple[float, float]]


class ThresholdMetrics(CurveMetrics, frozen=True):
    """Curves, and the confusion tables at the results' threshold, at the best F1, and at the wanted recall."""

    current: ConfusionTable | None
    best_f1: ConfusionTable
    at_recall: ConfusionTable | None


class PixelMetrics(CurveMetrics, frozen=True):
    """Curves over the pixels of all pictures together, and the mean of the pictures' own AUROCs.

    `f1` is the best that any threshold gives. `aupro` is the area under the mean share of each connected defect that
    is found, up to 30% of false pixels, and scaled to 1 (Bergmann et al., 2021).
    """

    mean_auroc: float | None
    f1: float | None = None
    aupro: float | None = None


def threshold_metrics(
    truth: np.ndarray,
    scores: np.ndarray,
    thresholds: np.ndarray,
    recall: float | None,
    names: Callable[[np.ndarray], list[str]],
    ruled: np.ndarray | None = None,
) -> ThresholdMetrics | None:
    """All metrics of n samples, or None if they are of one class.

    `truth` is true for the anomalous ones, and `thresholds` holds each one's current threshold, or NaN. `names` takes a
    boolean selection (n,) of the samples, and returns their names. Where rules decide, `ruled` has those now flagged.
    """
    from sklearn import metrics  # slow to import, and only `evaluate` needs it

    if not _has_both_classes(truth):
        return None
    scores = scores.astype(np.float64)

    def table(threshold: float | None, flagged: np.ndarray) -> ConfusionTable:
        tn, fp, fn, tp = metrics.confusion_matrix(truth, flagged).ravel().tolist()
        rates = metrics.precision_recall_fscore_support(truth, flagged, average="binary", zero_division=0)[:3]
        precision, found, f1 = map(float, rates)
        wrong = names(truth & ~flagged), names(flagged & ~truth)
        return ConfusionTable(threshold, tp, fn, fp, tn, precision, found, f1, *wrong)

    current = np.unique(thresholds)
    flagged = scores > thresholds if ruled is None else ruled
    single = float(current[0]) if len(current) == 1 and ruled is None else None
    best, wanted = choose_thresholds(truth, scores, recall)
    return ThresholdMetrics(
        **_curves(truth, scores, np.ones(len(truth), np.int64)),
        current=None if np.isnan(current).all() else table(single, flagged),
        best_f1=table(best, scores > best),
        at_recall=None if wanted is None else table(wanted, scores > wanted),
    )


def _curves(truth: np.ndarray, scores: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
    """The fields of `CurveMetrics`, for samples that each occur `counts` times."""
    from sklearn import metrics

    false_rate, true_rate, _ = metrics.roc_curve(truth, scores, sample_weight=counts)
    precision, recall, _ = metrics.precision_recall_curve(truth, scores, sample_weight=counts)
    return {
        "normal": int(counts[~truth].sum()),
        "anomalous": int(counts[truth].sum()),
        "auroc": float(metrics.auc(false_rate, true_rate)),
        "average_precision": float(metrics.average_precision_score(truth, scores, sample_weight=counts)),
        "roc": _simplified(false_rate, true_rate),
        "precision_recall": _simplified(recall[::-1], precision[::-1]),
    }


def choose_thresholds(truth: np.ndarray, scores: np.ndarray, recall: float | None) -> tuple[float, float | None]:
    """The highest threshold with the best F1, and the highest that reaches `recall` or comes closest to it.

    A threshold is above 0, so a score of 0 is never flagged.

    Examples
    --------
    >>> choose_thresholds(np.array([0, 1, 0, 0, 0, 1, 1], bool), np.array([1, 2, 3, 3.2, 4.1, 4.4, 9]), 1.0)
    (4.2, 1.5)
    """
    from sklearn.metrics import precision_recall_curve

    precisions, recalls, levels = precision_recall_curve(truth, scores)  # of flagging scores >= level
    usable = np.flatnonzero(levels > 0)[::-1]
    if not len(usable):
        return 1.0, None if recall is None else 1.0
    precisions, recalls = precisions[usable], recalls[usable]
    f1 = _f1(precisions, recalls).round(12)

    def below(choice: np.intp) -> float:
        level = usable[choice]
        return _round_between(max(float(levels[level - 1]), 0.0) if level else 0.0, float(levels[level]))

    return below(f1.argmax()), None if recall is None else below(np.argmax(recalls >= min(recall, recalls[-1])))


def _f1(precision: np.ndarray, recall: np.ndarray) -> np.ndarray:
    return 2 * precision * recall / np.maximum(precision + recall, 1e-300)


def _round_between(low: float, high: float) -> float:
    """A number of few digits near the middle of [low, high), which stays below `high` in the maps' float32 too."""
    for digits in range(1, 10):
        short = float(f"{(low + high) / 2:.{digits}g}")
        if abs(short - (low + high) / 2) <= (high - low) / 4 and np.float32(short) < np.float32(high):
            return short
    return low


def _simplified(x: np.ndarray, y: np.ndarray) -> list[tuple[float, float]]:
    """Subsample a curve in the unit square to a point for each _CURVE_STEP of its length, and both ends."""
    travelled = np.cumsum(np.abs(np.diff(x)) + np.abs(np.diff(y))) // _CURVE_STEP
    kept = np.append(True, np.diff(travelled, prepend=0) > 0)
    kept[-1] = True
    return list(zip(x[kept].round(5).tolist(), y[kept].round(5).tolist(), strict=True))


class PixelHistogram:
    """Counts of normal and of anomalous pixels by score. Its size is fixed, however many pictures are added."""

    def __init__(self) -> None:
        self._counts, self._shares = np.zeros((2, 2 ** (33 - _DROPPED_BITS)), np.int64)
        self._aurocs: list[float] = []

    @staticmethod
    def count(scores: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One picture's occupied bins, their counts, and the shares of its defects that they hold.

        A bin's number is the score's leading bits, and then the class.
        """
        pixel_bins = np.asarray(scores, np.float32).view(np.uint32) >> _DROPPED_BITS << 1 | mask
        bins, counts = np.unique(pixel_bins, return_counts=True)
        defects = ndimage.label(mask, np.ones((3, 3)))[0][mask]
        weights = _DEFECT_WEIGHT / np.bincount(defects)[defects]
        return bins, counts, np.bincount(np.searchsorted(bins, pixel_bins[mask]), weights, len(bins)).astype(np.int64)

    def add(self, bins: np.ndarray, counts: np.ndarray, shares: np.ndarray) -> None:
        """Add what `count` gave for one picture."""
        from sklearn.metrics import roc_auc_score

        self._counts[bins] += counts
        self._shares[bins] += shares
        truth, scores = _decode_bins(bins)
        if _has_both_classes(truth):
            self._aurocs.append(float(roc_auc_score(truth, scores, sample_weight=counts)))

    def metrics(self) -> PixelMetrics | None:
        """None if all pixels are of one class."""
        from sklearn.metrics import auc, precision_recall_curve, roc_curve

        truth, scores = _decode_bins(bins := np.flatnonzero(self._counts))
        if not _has_both_classes(truth):
            return None
        counts = self._counts[bins]
        mean = float(np.mean(sorted(self._aurocs))) if self._aurocs else None  # the same sum in any order
        f1 = float(_f1(*precision_recall_curve(truth, scores, sample_weight=counts)[:2]).max())
        # The per-region overlap is the recall when all defects weigh the same, whatever their size.
        rates, overlaps, _ = roc_curve(truth, scores, sample_weight=np.where(truth, self._shares[bins], counts))
        below, at_limit = rates < _PRO_LIMIT, np.interp(_PRO_LIMIT, rates, overlaps)
        aupro = float(auc([*rates[below], _PRO_LIMIT], [*overlaps[below], at_limit])) / _PRO_LIMIT
        return PixelMetrics(**_curves(truth, scores, counts), mean_auroc=mean, f1=f1, aupro=aupro)


def _decode_bins(bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The class and the score of each bin."""
    return (bins & 1).astype(np.bool_), (bins.astype(np.uint32) >> 1 << _DROPPED_BITS).view(np.float32)


def _has_both_classes(truth: np.ndarray) -> bool:
    return bool(truth.any() and not truth.all())
