"""Curves, thresholds and pixel counts, against brute force."""

import numpy as np
import pytest
from scipy import ndimage
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score

from dask_sbc.detection import accuracy


def sample(seed):
    """Scores with ties, zeros, and neighbours that single precision only just tells apart."""
    rng = np.random.default_rng(seed)
    truth = np.append([True, False], rng.random(rng.integers(1, 30)) < 0.5)
    scores = (rng.integers(0, 6, len(truth)) + truth).astype(np.float32) * np.float32(rng.uniform(0.01, 50))
    return truth, np.where((rng.random(len(truth)) < 0.4) & (scores > 0), np.nextafter(scores, np.inf), scores)


def f1(truth, flagged):
    return 2 * (truth & flagged).sum() / (truth.sum() + flagged.sum())


@pytest.mark.parametrize("seed", range(25))
def test_the_thresholds_are_the_best_of_all_cuts(seed):
    truth, scores = sample(seed)
    found = accuracy.threshold_metrics(
        truth, scores, np.full(len(truth), 2.0), 0.8, lambda chosen: np.flatnonzero(chosen).tolist()
    )
    cuts = [scores >= level for level in np.unique(scores[scores > 0])]
    assert found.best_f1.f1 == pytest.approx(max(f1(truth, cut) for cut in cuts))
    enough = [cut.sum() for cut in cuts if cut[truth].mean() >= 0.8]
    assert found.at_recall.true_positives + found.at_recall.false_positives == min(enough)
    for table in found.current, found.best_f1, found.at_recall:
        assert table.threshold > 0
        for flagged in scores > table.threshold, scores.astype(float) > table.threshold:
            assert table.misses == np.flatnonzero(truth & ~flagged).tolist()
            assert table.false_alarms == np.flatnonzero(flagged & ~truth).tolist()
            assert table.true_negatives == (~truth & ~flagged).sum()
    pairs = scores[truth, None] - scores[~truth]
    assert found.auroc == pytest.approx((pairs > 0).mean() + (pairs == 0).mean() / 2)


def test_a_score_of_zero_is_beyond_every_threshold():
    assert accuracy.choose_thresholds(np.array([True, True, False, False]), np.array([0, 8.0, 2, 0]), 1) == (5, 5)


def test_aupro_weighs_small_and_large_defects_alike_and_f1_is_the_best_of_all_thresholds():
    rng, counts, mask = np.random.default_rng(0), accuracy.PixelHistogram(), np.zeros((60, 80), bool)
    mask[5:35, 5:35] = mask[50:54, 60:65] = True
    scores = (rng.normal(9, 1, mask.shape) + 3 * mask * (np.arange(80) < 40)).astype(np.float32)
    counts.add(*counts.count(scores, mask))
    levels, defects = np.quantile(scores[~mask], 1 - np.linspace(0, 0.3, 1000)), ndimage.label(mask)[0]
    overlaps = [(scores[defects == defect] > level).mean() for level in levels for defect in (1, 2)]
    precision, recall, _ = precision_recall_curve(mask.ravel(), scores.ravel())
    assert counts.metrics().aupro == pytest.approx(np.mean(overlaps), abs=0.003)
    assert counts.metrics().f1 == pytest.approx((2 * precision * recall / (precision + recall)).max(), abs=0.001)


def test_the_histogram_gives_the_metrics_of_all_pixels():
    rng, counts = np.random.default_rng(0), accuracy.PixelHistogram()
    masks = rng.random((4, 50, 70)) < np.array([0, 0.05, 0.1, 0.3])[:, None, None]
    maps = (rng.normal(1, 1, masks.shape) + masks).astype(np.float32)
    maps[0, 0, 0] = 1e9  # bins of equal width would put all else into one
    for scores, mask in zip(maps, masks, strict=True):
        counts.add(*counts.count(scores, mask))
    found = counts.metrics()
    assert (found.normal, found.anomalous) == ((~masks).sum(), masks.sum())
    assert found.auroc == pytest.approx(roc_auc_score(masks.ravel(), maps.ravel()), abs=1e-5)
    assert found.average_precision == pytest.approx(average_precision_score(masks.ravel(), maps.ravel()), abs=2e-4)
    own = [roc_auc_score(masks[number].ravel(), maps[number].ravel()) for number in (1, 2, 3)]
    assert found.mean_auroc == pytest.approx(np.mean(own), abs=1e-4)
    assert len(found.roc) <= 802 and np.trapezoid(*np.transpose(found.roc)[::-1]) == pytest.approx(
        found.auroc, abs=1e-3
    )
