"""Detection accuracy with default settings. Our own figures are those of `evaluate`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

import dask_sbc as sbc
from benchmarks.baselines import frame_differences, nearest_neighbours, network_neighbours
from dask_sbc.store.reference import fitted_of
from datasets import fabric, inspection, umn, weizmann


def frame_auroc(scores: Mapping[str, np.ndarray], labels: Mapping[str, np.ndarray]) -> float:
    truth, values = (np.concatenate([table[name] for name in labels]) for table in (labels, scores))
    return float(roc_auc_score(truth[truth != umn.LEFT_OUT], values[truth != umn.LEFT_OUT]))


def enlarged(cells: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(cells[0]).resize(mask.shape[::-1], Image.Resampling.BILINEAR)).ravel()


def pixel_auroc(maps: Iterable[np.ndarray], masks: Iterable[np.ndarray]) -> float:
    truth, values = zip(*((m.ravel(), enlarged(cells, m)) for cells, m in zip(maps, masks, strict=True)), strict=True)
    return float(roc_auc_score(np.concatenate(truth), np.concatenate(values)))


def inspect(name: str, features: str, data: Path, scratch: Path) -> Iterator[str]:
    images = inspection.load(data, name)
    reference = sbc.fit(images.reference, scratch / "ref.zarr", features=features)
    results = sbc.score(images.queries, reference, scratch / "results")
    ours = sbc.evaluate(results, masks=images.mask_folder)
    false, caught = ours.items.current.false_positives / ours.items.normal, ours.items.current.recall
    yield f"image AUROC {ours.items.auroc:.3f}; flagged: {false:.1%} of good images, {caught:.1%} of defective ones"
    if ours.pixels:
        yield f"pixel AUROC {ours.pixels.auroc:.3f}, AUPRO {ours.pixels.aupro:.3f}, best F1 {ours.pixels.f1:.3f}"
    queries = [images.queries / item for item in images.masks]
    if features == "builtin":
        plain = [nearest_neighbours(path, reference).max() for path in queries]
    else:
        plain = network_neighbours(sorted(images.reference.iterdir()), queries, reference)
    yield f"plain neighbours: image AUROC {roc_auc_score([mask.any() for mask in images.masks.values()], plain):.3f}"


def few(data: Path, scratch: Path) -> Iterator[str]:
    images = inspection.load(data, "bottle")
    good = [np.asarray(Image.open(path)) for path in sorted(images.reference.glob("*.png"))]
    queries = [np.asarray(Image.open(images.queries / item)) for item in images.masks]
    defective = np.array([mask.any() for mask in images.masks.values()])
    for count in 5, 10:
        draws = (np.random.default_rng(seed).choice(len(good), count, replace=False) for seed in range(10))
        detectors = (sbc.Detector.fit([good[number] for number in draw]) for draw in draws)
        flagged = np.array([[detector.predict(query).flagged for query in queries] for detector in detectors])
        false, caught = flagged[:, ~defective].mean(), flagged[:, defective].mean()
        yield f"{count} good ones, ten draws: {false:.1%} of good images flagged, {caught:.1%} of defective ones"


def turned_parts(data: Path, scratch: Path) -> Iterator[str]:
    """Queries are turned by Pillow, which is not how the reference is."""
    images = inspection.load(data, "juice")
    defective = np.array([mask.any() for mask in images.masks.values()])
    for turn in 0, 20:
        detector = sbc.Detector(sbc.fit(sorted(images.reference.iterdir())[:60], scratch / f"{turn}", turn=turn))
        for degrees in 0, 15, 20:
            pictures = (Image.open(images.queries / item) for item in images.masks)
            queries = (
                one.rotate(degrees, Image.Resampling.BICUBIC, fillcolor=one.getpixel((5, 5))) for one in pictures
            )
            flagged = np.array([detector.predict(np.asarray(query)).flagged for query in queries])
            false, caught = flagged[~defective].mean(), flagged[defective].mean()
            yield f"--turn {turn}, turned by {degrees}°: {false:.0%} of good images flagged, {caught:.0%} of defective"


def alone(data: Path, scratch: Path) -> Iterator[str]:
    images = fabric.load(data)
    results = sbc.score(images.queries, None, scratch / "results")
    masks = {item: mask for item, mask in images.masks.items() if mask.any()}
    ours = sbc.evaluate(results, masks=images.mask_folder).pixels.mean_auroc
    yield f"{'composition':<20}mean pixel AUROC {ours:.3f} over {len(masks)} images"
    plain = []
    for number, (item, mask) in enumerate(masks.items()):
        own = sbc.fit(images.queries / item, scratch / f"{number}.zarr")
        plain.append(pixel_auroc([nearest_neighbours(images.queries / item, own, from_itself=True)], [mask]))
    yield f"{'nearest neighbours':<20}mean pixel AUROC {np.mean(plain):.3f}"


def watch(load: Callable[[Path], umn.Footage], data: Path, scratch: Path) -> Iterator[str]:
    footage = load(data)
    reference = sbc.fit(footage.reference, scratch / "ref.zarr", mirror=footage.mirror)
    results = sbc.score(footage.queries, reference, scratch / "results")
    yield f"{'score':<20}frame AUROC {sbc.evaluate(results, labels=footage.labels).frames.auroc:.3f}"
    per_step = fitted_of(reference).contents.settings.step_frames
    for method, scores in {
        "nearest neighbours": lambda path: nearest_neighbours(path, reference).max(axis=(1, 2)).repeat(per_step),
        "frame differences": frame_differences,
    }.items():
        by_name = {path.name: scores(path)[: len(footage.labels[path.name])] for path in footage.queries}
        yield f"{method:<20}frame AUROC {frame_auroc(by_name, footage.labels):.3f}"
    met, alarms = [], []
    for name, labels in footage.labels.items():
        inside = np.zeros(len(labels), bool)
        for event in results[name].events.itertuples():
            inside[event.start_frame : event.end_frame + 1] = True
        alarms.append(inside[labels == umn.NORMAL])
        met += [inside[labels == umn.UNUSUAL].any()] * bool((labels == umn.UNUSUAL).any())
    false = np.concatenate(alarms).mean()
    yield f"events meet {sum(met)} of {len(met)} unusual clips, and hold {false:.1%} of normal frames"


CASES = {
    **{f"{name} {f}": partial(inspect, name, f) for f in ("builtin", "dinov2-small") for name in inspection.SETS},
    "five bottles": few,
    "turned parts": turned_parts,
    "fabric": alone,
    **{f"umn {scene}": partial(watch, partial(umn.load, scene=scene)) for scene in umn.SCENES},
    "unusual action": partial(watch, weizmann.unusual_action),
}
