"""What each channel of video finds alone: the AUROC of its own peak in each frame."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import dask_sbc as sbc
from benchmarks.baselines import nearest_neighbours, plain_exemplars
from dask_sbc.composition.reference_index import window_edges
from dask_sbc.engine.composer import Composer
from dask_sbc.engine.grid import CellGrid
from dask_sbc.engine.loading import channels_of, index_of
from dask_sbc.engine.sources import probe
from dask_sbc.flows.worker_cache import WorkerStore
from dask_sbc.media.source import Source
from dask_sbc.store.extents import frame_scores
from dask_sbc.store.reference import Reference, fitted_of
from datasets import ped2, scenes, umn, weizmann


def peaks(path: Path, reference: Reference) -> dict[str, np.ndarray]:
    """Each channel's surprise in each frame, before the commonplace fades. And plain nearest neighbours' distance."""
    state, contents, manifest = fitted_of(reference)
    settings = contents.settings
    grid = CellGrid(probe(Source(path.name, "video", str(path), "")), settings)
    steps, store = grid.shape[0], WorkerStore(state.folder)
    composer, models = Composer(index_of(store, state.key), settings, outlines=False), channels_of(store, state.key)
    windows = composer.compose_windows(grid, window_edges(steps, settings.block[0]))
    _, observation = grid.chunk_to_score(0, steps).observe()
    (others,) = models.score_video(observation, [range(steps)])
    maps = models.channels[0].score((np.concatenate([window.irregularity for window in windows]), True))
    maps += list(others.values.swapaxes(0, 1))
    bits = (tail.surprise(values.max(axis=(1, 2))) for tail, values in zip(manifest.fusion.tails, maps, strict=True))
    by_step = {one.name: np.max([next(bits) for _ in one.priors], axis=0) for one in models.channels}
    by_step["neighbours"], table, by_frame = (
        nearest_neighbours(path, reference).max(axis=(1, 2)),
        grid.steps(0, steps),
        {},
    )
    for name, values in by_step.items():
        table["peak"] = values - values.min()
        by_frame[name] = frame_scores(table, grid.probed.probe.frames) + values.min()
    return by_frame


def by_frame(load: Callable[[Path], Sequence[umn.Footage]], data: Path, scratch: Path) -> Iterator[str]:
    scores, truth = defaultdict(list), []
    for number, footage in enumerate(load(data)):
        reference = sbc.fit(footage.reference, scratch / f"{number}.zarr", mirror=footage.mirror)
        plain = plain_exemplars(footage.reference)
        for path in footage.queries:
            labelled = np.flatnonzero(footage.labels[path.name] != umn.LEFT_OUT)
            truth.append(footage.labels[path.name][labelled])
            for name, values in (peaks(path, reference) | {"plain exemplars": plain(path)}).items():
                scores[name].append(values[labelled])
    yield ", ".join(f"{n} {roc_auc_score(np.concatenate(truth), np.concatenate(s)):.3f}" for n, s in scores.items())


def by_clip(cameras: str, data: Path, scratch: Path) -> Iterator[str]:
    """The incidents that a channel alone puts above every quiet clip of their camera, if it has any."""
    above = defaultdict(list)
    for camera, scene in scenes.load(data, cameras).items():
        reference = sbc.fit(scene.reference, scratch / f"{camera}.zarr")
        plain = plain_exemplars(scene.reference)
        found = {path.name: peaks(path, reference) | {"plain exemplars": plain(path)} for path in scene.queries}
        quiet = [found[item] for item, label in scene.labels.items() if label.expect == scenes.QUIET]
        for item in (item for item, label in scene.labels.items() if label.expect == scenes.INCIDENT and quiet):
            for name, values in found[item].items():
                above[name] += [Path(item).stem] * bool(values.max() > max(one[name].max() for one in quiet))
    yield from (f"{name:<16}{len(items)}: {', '.join(items)}" for name, items in above.items())


CASES = {
    "ped2": partial(by_frame, ped2.load),
    **{f"umn {scene}": partial(by_frame, lambda data, scene=scene: [umn.load(data, scene)]) for scene in umn.SCENES},
    "unusual action": partial(by_frame, lambda data: [weizmann.unusual_action(data)]),
    **{name: partial(by_clip, name) for name in scenes.SETS},
}
