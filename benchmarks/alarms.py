"""Whether video events are the ones an operator wants, with default settings."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path

import av
import numpy as np

import dask_sbc as sbc
from dask_sbc.store.reference import Reference
from datasets import ped2, scenes, staged, umn


def walkway(data: Path, scratch: Path) -> Iterator[str]:
    labels, inside = {}, {}
    for number, fold in enumerate(ped2.load(data)):
        reference = sbc.fit(fold.reference, scratch / f"{number}.zarr", mirror=fold.mirror)
        results = sbc.score(fold.queries, reference, scratch / "results")  # together, to pool the folds
        labels |= fold.labels
        for name, frames in fold.labels.items():
            inside[name] = np.zeros(len(frames), bool)
            for event in results[name].events.itertuples():
                inside[name][event.start_frame : event.end_frame + 1] = True
    truth, alarmed = (np.concatenate(list(table.values())) for table in (labels, inside))
    caught, false = (alarmed[truth == sort].mean() for sort in (umn.UNUSUAL, umn.NORMAL))
    yield f"frame AUROC {sbc.evaluate(results, labels=labels).frames.auroc:.3f}"
    yield f"events hold {caught:.1%} of unusual frames, and {false:.1%} of normal ones"


def flashing(clip: Path, reference: Reference) -> bool:
    """Whether a block of flashing colours, a fifth of the picture high, raises an event in this clip."""
    with av.open(clip) as video:
        fps = float(video.streams.video[0].average_rate)
        frames = np.stack(
            [one.to_ndarray(format="rgb24") for one in islice(video.decode(video=0), max(12, int(5 * fps)))]
        )
    (start, side), (y, x) = np.floor_divide(frames.shape[:2], 5), np.floor_divide(frames.shape[1:3], 2.4).astype(int)
    frames[start : 4 * start, y : y + side, x : x + side] = np.random.default_rng(0).integers(
        0, 256, (3 * start, 1, 1, 3)
    )
    return bool((sbc.Detector(reference).predict(frames, source_fps=fps).events.fault == "").any())


def judge(cameras: Mapping[str, scenes.Scene], scratch: Path) -> Iterator[str]:
    """The clips that are right, of each sort. The protocol forgives a false camera fault, so those are named apart."""
    verdicts: dict[str, dict[str, bool]] = {sort: {} for sort in scenes.SORTS}
    false_faults, blind = [], []
    for name, scene in cameras.items():
        reference = sbc.fit(scene.reference, scratch / f"{name}.zarr")
        results = sbc.score(scene.queries, reference, scratch / f"{name}-results")
        quiet = (clip for clip in scene.queries if scene.labels[clip.name].expect == scenes.QUIET)
        blind += [name] * (not flashing(next(quiet, scene.reference[0]), reference))
        for item, label in scene.labels.items():
            clip, events = f"{name}/{Path(item).stem}", results[item].events
            verdicts[label.expect][clip] = scenes.is_right(events, label)
            if label.expect != scenes.CAMERA and (events["kind"] == scenes.CAMERA).any():
                false_faults.append(clip)
    for sort, clips in verdicts.items():
        wrong = [clip for clip, right in clips.items() if not right]
        yield f"{sort:<10}{len(clips) - len(wrong)} of {len(clips)} right; wrong: {', '.join(wrong) or 'none'}"
    yield f"camera events without a fault: {', '.join(false_faults) or 'none'}"
    yield f"cameras that miss a flashing block: {', '.join(blind) or 'none'}"


def given(name: str, data: Path, scratch: Path) -> Iterator[str]:
    return judge(scenes.load(data, name), scratch)


def generated(part: str, data: Path, scratch: Path) -> Iterator[str]:
    staged.make(data, scratch / part, part)
    return judge(scenes.read(scratch / part), scratch)


CASES = {
    "ped2": walkway,
    **{name: partial(given, name) for name in scenes.SETS},
    **{part: partial(generated, part) for part in staged.PARTS},
}
