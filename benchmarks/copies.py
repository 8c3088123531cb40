"""`reuse` and `duplicates`, beside a perceptual hash."""

import io
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations
from pathlib import Path

import dask.config
import numpy as np
import pandas as pd
from scipy.ndimage import affine_transform
from skimage import data as photographs

import dask_sbc as sbc
from benchmarks import peers
from benchmarks.timing import measure, sbc_command
from benchmarks.workloads import encoded
from dask_sbc.cluster.connect import connect
from dask_sbc.retrieval.copies.search import MIN_EVIDENCE
from datasets import inspection, splices, twins, weizmann
from datasets.editing import read

_SEEDS = 1, 2
_TINY = 1e-3  # bits, so that every look-alike that is fitted at all has a row


def _span_accuracy(spans: pd.DataFrame, copies: Sequence[splices.Copy]) -> str:
    """Count the planted copies that have a row within 0.2 s and with an IoU of 0.7, and the other rows."""
    true, found = set(), 0
    for copy in copies:
        rows = spans[(spans["query"] == copy.query) & (spans.reference.str.removeprefix("twin-") == copy.reference)]
        middle = (copy.start + copy.end) / 2
        speed = (rows.reference_end - rows.reference_start) / (rows.query_end - rows.query_start)
        theirs = rows.reference_start + speed * (middle - rows.query_start)
        offset = (theirs - copy.reference_start - copy.speed * (middle - copy.start)).abs()
        shared = rows.query_end.clip(upper=copy.end) - rows.query_start.clip(lower=copy.start)
        overlap = shared / (rows.query_end.clip(lower=copy.end) - rows.query_start.clip(upper=copy.start))
        right = rows[(offset <= 0.2) & (overlap >= 0.7)]
        true |= set(right.index)
        found += (right.reference == copy.reference).any()
    least = f", least evidence {spans.evidence[sorted(true)].min():.0f} bits" if "evidence" in spans else ""
    return f"{found} of {len(copies)} found, {len(spans) - len(true)} false{least}"


def reuse(data: Path, scratch: Path, repeated: bool = False, **edits: bool) -> Iterator[str]:
    copies, ours, theirs, seconds = [], [], {31: [], 50: []}, np.zeros(2)
    for seed in _SEEDS:
        folder = scratch / str(seed)
        copies += [copy._replace(query=f"{seed}/{copy.query}") for copy in splices.make(data, folder, seed, **edits)]
        if repeated:
            splices.repeat_a_third(folder)
        archive, queries, table = folder / "reference", folder / "queries", folder / "spans.csv"
        seconds[0] += sbc_command("reuse", queries, "--reference", archive, "-o", table, "--no-view").cpu
        ours.append(pd.read_csv(table).assign(query=lambda rows, seed=seed: f"{seed}/" + rows["query"]))
        for distance, tables in theirs.items():
            usage = measure(peers.python("pdq"), Path(__file__).with_name("run_pdq.py"), archive, queries, distance)
            rows = pd.read_csv(io.StringIO(usage.output), comment="#")
            tables.append(rows.assign(query=f"{seed}/" + rows["query"]).drop(columns="evidence", errors="ignore"))
            seconds[1] += usage.cpu / len(theirs)
    yield f"{_span_accuracy(pd.concat(ours, ignore_index=True), copies)}; {seconds[0] / seconds[1]:.1f}x PDQ's CPU time"
    for distance, tables in theirs.items():
        yield f"PDQ within {distance} bits: {_span_accuracy(pd.concat(tables, ignore_index=True), copies)}"
    yield f"CPU seconds: {seconds[0]:.0f} against {seconds[1]:.0f}"


def many_shards(data: Path, scratch: Path) -> Iterator[str]:
    """Cropped copies, with so small shards that a key is looked up in few of them, as in a very large archive."""
    copies = splices.make(data, scratch, _SEEDS[-1], cropped=True)
    with dask.config.set({"sbc.shard-bytes": 1}):  # as many as there are sources
        spans = sbc.reuse(scratch / "queries", scratch / "reference")
    yield f"{len(list((scratch / 'reference').iterdir()))} shards: {_span_accuracy(spans, copies)}"


def files_gone(data: Path, scratch: Path) -> Iterator[str]:
    copies = splices.make(data, scratch, _SEEDS[-1])
    references = {size: sbc.fit(scratch / "reference", scratch / size, max_size=size) for size in ("none", "1GB")}
    shutil.rmtree(scratch / "reference")
    for size, reference in references.items():
        yield f"--max-size {size}: {_span_accuracy(sbc.reuse(scratch / 'queries', reference), copies)}"


def look_alikes(data: Path, scratch: Path) -> Iterator[str]:
    """Each take is searched for among the other takes of its camera, also as a mirror image. No row is a copy."""
    cameras = [weizmann.clips(data), sorted((data / "ped2/clips").iterdir())]
    cameras += [sorted(scene.glob("*/*.mp4")) for scene in sorted((data / "umn").glob("scene*"))]
    with connect():
        found = [sbc.reuse(takes, takes, mirror=True, skip_self=True, min_evidence=_TINY) for takes in cameras]
    clips = [read(path, "") for takes in cameras for path in takes]
    evidence = pd.concat(found).evidence
    minutes = sum(len(clip.frames) / clip.fps for clip in clips) / 60
    yield f"{len(clips)} takes of {len(cameras)} cameras, {minutes:.0f} minutes"
    yield f"{(evidence >= MIN_EVIDENCE).sum()} false spans; the best look-alike has {max(evidence, default=0):.0f} bits"


def _group_accuracy(items: Sequence[Path], originals: Mapping[Path, Path]) -> str:
    groups, related = sbc.duplicates({str(path): path for path in (*items, *originals)}, return_pairs=True)
    pairs = {frozenset(map(Path, pair)) for _, names in groups.groupby("group").item for pair in combinations(names, 2)}
    patched = {frozenset(map(Path, pair)) for pair in related[related.relation == "patched"][["item", "other"]].values}
    missed = [twin.stem.split("-")[0] for twin, path in originals.items() if {twin, path} not in pairs | patched]
    replaced = {Path(row.item): Path(row.replaced_by) for row in groups[~groups.keep].itertuples()}
    wrong = sorted(f"{path.name} by {other.name}" for path, other in replaced.items() if path not in originals)
    found = len(originals) - len(missed)
    others = {tuple(sorted(originals.get(path, path).name for path in pair)) for pair in pairs}
    joined = sorted(pair for pair in others if pair[0] != pair[1])
    return (
        f"{found} of {len(originals)} twins among {len(items)} items, "
        f"{sum({*twins} in patched - pairs for twins in originals.items())} of them as patched pairs; "
        f"missed: {missed}; also joined: {joined}; "
        f"{len(replaced) - len(wrong)} twins can be deleted; originals that are replaced: {wrong}"
    )


def duplicate_clips(data: Path, scratch: Path) -> Iterator[str]:
    for seed in _SEEDS:
        yield _group_accuracy(weizmann.clips(data), twins.of_clips(data, scratch / str(seed), seed))


def duplicate_pictures(data: Path, scratch: Path) -> Iterator[str]:
    with connect():
        for name, folder in inspection.SETS.items():
            paths = sorted((data / folder).glob("train/good/*"))
            yield f"{name}: {_group_accuracy(paths, twins.of_pictures(paths, scratch / name, _SEEDS[-1]))}"


def _unlike_clips(data: Path, count: int) -> Iterator[np.ndarray]:
    """A second each of a Weizmann figure before a crop of a photograph, both turned and scaled at random."""
    rng = np.random.default_rng(0)
    clips = [np.array(read(path, "").frames[:25])[:, ::2, ::2, 1].astype(np.float32) for path in weizmann.clips(data)]
    figures = [clip - np.median(clip, axis=0) for clip in clips]
    scenes = [getattr(photographs, name)() for name in ("camera", "brick", "grass", "gravel", "moon")]
    for number in range(count):
        turns = np.linalg.qr(rng.normal(size=(2, 2, 2)))[0] * rng.uniform(0.7, 1.4, (2, 1, 2))
        clip, scene, centre = figures[number % len(figures)], scenes[rng.integers(len(scenes))], np.array([36, 45])
        offset = centre - turns[0] @ centre + rng.uniform(-10, 10, 2)
        figure = np.stack([affine_transform(frame, turns[0], offset, order=1) for frame in clip])
        behind = affine_transform(scene, 2 * turns[1], rng.uniform(0, 512, 2), clip.shape[1:], order=1, mode="mirror")
        yield (figure + behind).clip(0, 255).astype(np.uint8)[..., None].repeat(3, axis=-1)


def scaling(data: Path, scratch: Path) -> Iterator[str]:
    paths = [encoded(clip, scratch / f"{number}.mp4") for number, clip in enumerate(_unlike_clips(data, 10_000))]
    seconds = []
    with connect(), dask.config.set({"sbc.shard-bytes": "1 MB"}):  # about a hundred clips, so that shards are many
        sbc.duplicates(paths[:3])
        for count in 1000, 10_000:
            began = time.process_time()
            groups = sbc.duplicates(paths[:count])
            seconds.append(time.process_time() - began)
            yield f"{count:,} clips: {seconds[-1]:.0f} s of CPU; {len(groups)} items in groups"
    yield f"ten times the archive takes {seconds[1] / seconds[0]:.1f}x the CPU time"


CASES = {
    "reuse plain": reuse,
    "reuse, a third twice": partial(reuse, repeated=True),
    "reuse cropped": partial(reuse, cropped=True),
    "reuse retimed": partial(reuse, retimed=True),
    "many shards": many_shards,
    "files gone": files_gone,
    "look-alikes": look_alikes,
    "duplicate clips": duplicate_clips,
    "duplicate pictures": duplicate_pictures,
    "duplicates scaling": scaling,
}
