"""Detection accuracy with default settings."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

import dask_sbc as sbc
from datasets import inspection, umn


def frame_auroc(scores: Mapping[str, np.ndarray], labels: Mapping[str, np.ndarray]) -> float:
    truth, values = (np.concatenate([table[name] for name in labels]) for table in (labels, scores))
    return float(roc_auc_score(truth[truth != umn.LEFT_OUT], values[truth != umn.LEFT_OUT]))


def enlarged(cells: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(cells[0]).resize(mask.shape[::-1], Image.Resampling.BILINEAR)).ravel()


def pixel_auroc(maps: Iterable[np.ndarray], masks: Iterable[np.ndarray]) -> float:
    truth, values = zip(*((m.ravel(), enlarged(cells, m)) for cells, m in zip(maps, masks, strict=True)), strict=True)
    return float(roc_auc_score(np.concatenate(truth), np.concatenate(values)))


def inspect(name: str, data: Path, scratch: Path) -> Iterator[str]:
    images = inspection.load(data, name)
    results = sbc.score(images.queries, sbc.fit(images.reference, scratch / "ref.zarr"), scratch / "results")
    defective = [mask.any() for mask in images.masks.values()]
    maps = [np.asarray(results[item].irregularity) for item in images.masks]
    image = roc_auc_score(defective, [results[item].score for item in images.masks])
    yield f"image AUROC {image:.3f}, pixel AUROC {pixel_auroc(maps, images.masks.values()):.3f}"


def escape(scene: str, data: Path, scratch: Path) -> Iterator[str]:
    footage = umn.load(data, scene)
    results = sbc.score(footage.queries, sbc.fit(footage.reference, scratch / "ref.zarr"), scratch / "results")
    yield f"frame AUROC {frame_auroc({name: r.frame_scores for name, r in results.items()}, footage.labels):.3f}"


CASES = {
    **{name: partial(inspect, name) for name in inspection.SETS},
    **{f"umn {scene}": partial(escape, scene) for scene in umn.SCENES},
}
