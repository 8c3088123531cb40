"""Whether video events are the ones an operator wants, with default settings."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

import dask_sbc as sbc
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


def judge(cameras: Mapping[str, scenes.Scene], scratch: Path) -> Iterator[str]:
    """The clips that are right, of each sort. The protocol forgives a false camera fault, so those are named apart."""
    verdicts: dict[str, dict[str, bool]] = {sort: {} for sort in scenes.SORTS}
    false_faults = []
    for name, scene in cameras.items():
        reference = sbc.fit(scene.reference, scratch / f"{name}.zarr")
        results = sbc.score(scene.queries, reference, scratch / f"{name}-results")
        for item, label in scene.labels.items():
            clip, events = f"{name}/{Path(item).stem}", results[item].events
            verdicts[label.expect][clip] = scenes.is_right(events, label)
            if label.expect != scenes.CAMERA and (events["kind"] == scenes.CAMERA).any():
                false_faults.append(clip)
    for sort, clips in verdicts.items():
        wrong = [clip for clip, right in clips.items() if not right]
        yield f"{sort:<10}{len(clips) - len(wrong)} of {len(clips)} right; wrong: {', '.join(wrong) or 'none'}"
    yield f"camera events without a fault: {', '.join(false_faults) or 'none'}"


def given(data: Path, scratch: Path) -> Iterator[str]:
    return judge(scenes.load(data), scratch)


def generated(part: str, data: Path, scratch: Path) -> Iterator[str]:
    staged.make(data, scratch / part, part)
    return judge(scenes.read(scratch / part), scratch)


CASES = {"ped2": walkway, "scenes": given, **{part: partial(generated, part) for part in staged.PARTS}}
