"""Retrieval, clustering and appending."""

import time
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from sklearn.metrics import normalized_mutual_info_score, roc_auc_score

import dask_sbc as sbc
from dask_sbc.cluster.connect import connect
from datasets import inspection, weizmann


def retrieval(data: Path, scratch: Path) -> Iterator[str]:
    clips = weizmann.clips(data)
    with connect():
        sbc.rank(clips[:1], clips[:2], mirror=True)  # so that compiling is not timed
        began = time.process_time()
        reference = sbc.fit(clips, scratch / "ref.zarr", mirror=True)
        fitted = time.process_time()
        ranks = sbc.rank(clips, reference, top=20)
        ratio = (time.process_time() - fitted) / (fitted - began)
    right = 0
    for query, matches in ranks.groupby("query"):
        person, action = weizmann.person_and_action(query)
        others = [theirs for who, theirs in map(weizmann.person_and_action, matches.reference) if who != person]
        right += others[:1] == [action]
    yield f"{right} of {len(clips)} best matches by another person show the same action"
    yield f"ranking takes {ratio:.1f}x the CPU time of the fit"


def stills(data: Path, scratch: Path) -> Iterator[str]:
    """A frame from anywhere in each Weizmann clip, as a JPEG, against all the clips."""
    rng, clips, seconds = np.random.default_rng(0), weizmann.clips(data), {}
    (scratch / "stills").mkdir()
    for path in clips:
        with av.open(path) as container:
            frames = list(container.decode(video=0))
            number = int(rng.integers(len(frames)))
            frames[number].to_image().save(scratch / f"stills/{path.stem}.jpg", quality=75)
            seconds[f"{path.stem}.jpg"] = float(number / container.streams.video[0].average_rate)
    best = sbc.rank(scratch / "stills", clips, top=1)
    own = best[best["query"].str.removesuffix(".jpg") == best.reference.str.removesuffix(".avi")]
    timely = ((own.reference_start + own.reference_end) / 2 - own["query"].map(seconds)).abs() <= 0.2
    yield f"{len(own)} of {len(clips)} frames find their own clip first, {timely.sum()} of them within 0.2 s"


def cluster(data: Path, scratch: Path) -> Iterator[str]:
    reference = sbc.fit(weizmann.clips(data), scratch / "ref.zarr", mirror=True)
    for k in 10, None:
        table = sbc.cluster_items(reference, k=k)
        actions = [weizmann.person_and_action(name)[1] for name in table["item"]]
        made = f"K = {k}" if k else f"K chosen as {table.cluster.max() + 1}"
        yield f"{made}: NMI {normalized_mutual_info_score(actions, table.cluster):.3f} with the actions"


def _excerpts(data: Path) -> dict[str, np.ndarray]:
    """Ten distinct 16-frame excerpts of each Weizmann clip, each with its own start, crop and side."""
    rng, excerpts = np.random.default_rng(0), {}
    for path in weizmann.clips(data):
        with av.open(path) as container:
            frames = np.stack([frame.to_ndarray(format="gray") for frame in container.decode(video=0)])
        for number, start in enumerate(np.linspace(0, len(frames) - 16, 10).astype(int)):
            y, x = rng.integers(16, size=2)
            excerpts[f"{path.stem}/{number}"] = frames[start : start + 16, y : y + 128, x : x + 160][
                ..., :: (-1) ** number
            ]
    return excerpts


def rank_scaling(data: Path, scratch: Path) -> Iterator[str]:
    """The queries are of a person whom the reference lacks, so that no match is a near copy."""
    excerpts = _excerpts(data)
    stored = sorted(name for name in excerpts if not name.startswith("daria"))
    queries = {name: excerpts[name] for name in sorted(excerpts.keys() - stored)[::2]}
    seconds = []
    with connect():
        for size, names in enumerate((stored[::10], stored)):
            reference = sbc.fit({name: excerpts[name] for name in names}, scratch / f"{size}.zarr", max_size="none")
            sbc.rank(dict(list(queries.items())[:1]), reference)
            began = time.process_time()
            ranks = sbc.rank(queries, reference)
            seconds.append(time.process_time() - began)
        yield f"{len(stored)} items against {len(stored[::10])}: {seconds[1] / seconds[0]:.2f}x the CPU time a query"
        every = sbc.rank(queries, reference, top=1, shortlist=len(stored))
    same = (ranks[ranks["rank"] == 1].reference.to_numpy() == every.reference.to_numpy()).sum()
    yield f"the same best match as composing all {len(stored)} pairs for {same} of {len(queries)} queries"


def append(data: Path, scratch: Path) -> Iterator[str]:
    images = inspection.load(data, "bottle")
    paths = sorted(images.reference.glob("*.png"))
    old, new = paths[: len(paths) * 10 // 11], paths[len(paths) * 10 // 11 :]
    seconds, aurocs = [], []
    with connect():
        sbc.fit(old, scratch / "grown.zarr")
        for name, sources, options in ("grown", new, {"append": True}), ("full", paths, {}):
            began = time.process_time()
            reference = sbc.fit(sources, scratch / f"{name}.zarr", **options)
            seconds.append(time.process_time() - began)
            results = sbc.score(images.queries, reference, scratch / name)
            aurocs.append(
                roc_auc_score([m.any() for m in images.masks.values()], [results[n].score for n in images.masks])
            )
    yield f"{len(new)} bottles onto {len(old)}: {seconds[0] / seconds[1]:.2f} of a full fit's CPU time"
    yield f"image AUROC {aurocs[0]:.3f} appended, {aurocs[1]:.3f} fitted whole"


CASES = {"retrieval": retrieval, "stills": stills, "cluster": cluster, "rank scaling": rank_scaling, "append": append}
