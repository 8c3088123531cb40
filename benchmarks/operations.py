"""Unattended runs: kills, reruns, several hosts, long jobs in little memory, and what limits a cluster."""

import os
import time
from collections.abc import Iterator, Sequence
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np
from distributed import span

import dask_sbc as sbc
from benchmarks import workloads
from benchmarks.hosts import on_three_hosts
from benchmarks.metering import Cost, metered
from dask_sbc.cluster.tasks import graph_of, map_items
from dask_sbc.engine.executor import Call
from dask_sbc.store.arrays import StoredArray
from dask_sbc.store.folder import Folder
from dask_sbc.store.reference import fitted_of
from datasets import umn
from tests.support import stores
from tests.support.processes import Cluster

_KILLS = 20
_SPEEDUP_SECONDS = 900
_PANS, _PAN_FRAMES = 71, 280  # a clip and its mirror image fill a shard


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _compared(tenth: Cost, whole: Cost) -> Iterator[str]:
    yield f"tasks {tenth.tasks:,} and {whole.tasks:,}; wall {tenth.wall_seconds:.0f} s and {whole.wall_seconds:.0f} s"
    for role, (cpu, peak) in whole.usage.items():
        less_cpu, less_peak = tenth.usage[role]
        yield (
            f"{role:<10}CPU {less_cpu:.1f} s and {cpu:.1f} s ({cpu / less_cpu:.1f}x); "
            f"peak {less_peak / 1e6:.0f} MB and {peak / 1e6:.0f} MB ({peak / less_peak:.2f}x)"
        )


def _score_alone(scratch: Path, first: Path, source: Path, reference: Path, workers: int = 1) -> Cost:
    """On a fresh cluster. Scoring `first` loads the kernels, whose time would flatter the longer job."""
    output = scratch / f"results-{source.stem}-{workers}"
    with metered(scratch, workers) as cluster:
        cluster.run("score", first, "--reference", reference, "-o", output.with_suffix(".first"))
        return cluster.run("score", source, "--reference", reference, "-o", output)


def _fitted(scratch: Path, normal: Path | Sequence[Path], query: Path) -> Path:
    """The query is scored here so that no measured worker has to compile a kernel."""
    sbc.score(query, sbc.fit(normal, scratch / "reference"), scratch / "compiled")
    return scratch / "reference"


def hour(data: Path, scratch: Path) -> Iterator[str]:
    footage, size = umn.load(data, "scene1"), (128, 80)
    query = workloads.rescaled(footage.queries, scratch / "query.mp4", *size)
    reference = _fitted(scratch, workloads.rescaled(footage.reference, scratch / "normal.mp4", *size), query)
    videos = [workloads.looped(query, scratch / f"{seconds}.mp4", seconds) for seconds in (360, 3600)]
    yield f"6 and 60 minutes of {size[0]}x{size[1]} at {workloads.FPS} frames/s, looped from UMN scene 1"
    yield from _compared(*(_score_alone(scratch, query, video, reference) for video in videos))


def images(_: Path, scratch: Path) -> Iterator[str]:
    side, first = 32, workloads.crops(scratch / "first", 4, 32, seed=1)
    reference = _fitted(scratch, workloads.crops(scratch / "normal", 50, side, seed=0), first)
    folders = [workloads.crops(scratch / str(count), count, side, seed=2) for count in (1000, 10_000)]
    yield f"1,000 and 10,000 images of {side}x{side}"
    yield from _compared(*(_score_alone(scratch, first, folder, reference) for folder in folders))


def large_reference(_: Path, scratch: Path) -> Iterator[str]:
    normal = workloads.pans(scratch / "normal", _PANS, _PAN_FRAMES, seed=0)
    (first,), queries = workloads.pans(scratch / "first", 1, 16, seed=1), scratch / "queries"
    workloads.pans(queries, 4, 128, seed=2)
    _fitted(scratch, first, first)
    fits, scores = [], []
    for count in _PANS // 10, _PANS:
        reference = scratch / str(count) / "reference"
        with metered(scratch) as cluster:
            fits.append(cluster.run("fit", *normal[:count], "--mirror", "--max-size", "none", "-o", reference))
        scores.append(_score_alone(reference.parent, first, queries, reference))
        shards = len(list(reference.glob("shards/*/done")))
        loaded = sum(StoredArray.open(Folder.at(path.parent)).nbytes for path in reference.glob("shards/*/*/zarr.json"))
        yield (
            f"{count * _PAN_FRAMES:,} frames of 320x208, mirrored: {shards} shards, "
            f"{loaded / 1e9:.2f} GB loaded and {_bytes_in(reference) / 1e9:.2f} GB stored"
        )
    yield from (f"fit:   {line}" for line in _compared(*fits))
    yield from (f"score: {line}" for line in _compared(*scores))


def two_workers(data: Path, scratch: Path) -> Iterator[str]:
    """It needs two idle cores. The times include the client's start."""
    footage = umn.load(data, "scene1")
    query = workloads.rescaled(footage.queries, scratch / "query.mp4", 320, 208)
    reference = _fitted(scratch, footage.reference, query)
    video = workloads.looped(query, scratch / "long.mp4", _SPEEDUP_SECONDS)
    one, two = (_score_alone(scratch, query, video, reference, workers).wall_seconds for workers in (1, 2))
    yield f"{_SPEEDUP_SECONDS} s of 320x208: one worker {one:.1f} s, two {two:.1f} s ({one / two:.2f}x), start to exit"


def scheduler(data: Path, scratch: Path) -> Iterator[str]:
    """Spans of tasks that do nothing give the scheduler's time, and a real run gives the length of a task."""
    footage = umn.load(data, "scene1")
    query = workloads.rescaled(footage.queries, scratch / "query.mp4", 320, 208)
    video = workloads.looped(query, scratch / "long.mp4", 120)
    real = _score_alone(scratch, query, video, _fitted(scratch, footage.reference, query))
    task_seconds = real.usage["worker"].cpu_seconds / real.tasks
    yield f"2 minutes of 320x208: {real.tasks} tasks of {task_seconds * 1000:.0f} ms of a worker's CPU time"
    with metered(scratch) as cluster:

        def start(_: int) -> Call:
            described = Call("describe", bytes, 8)
            tiles = [Call("search", len, described) for _ in range(8)]
            return Call("gather", sum, tiles)

        for spans in 200, 2000:
            before, own = cluster.usage()["scheduler"], time.process_time()
            with span("sbc score"):
                tasks = 10 * sum(1 for _ in map_items(cluster.client, graph_of(start), range(spans)))
            after, own = cluster.usage()["scheduler"], (time.process_time() - own) / tasks
            each = (after.cpu_seconds - before.cpu_seconds) / tasks
            yield (
                f"{tasks:,} empty tasks: the scheduler {each * 1000:.2f} ms each and a peak of "
                f"{after.peak_bytes / 1e6:.0f} MB, so it feeds {task_seconds / each:.0f} threads; "
                f"the client {own * 1000:.2f} ms each, so it feeds {task_seconds / own:.0f}"
            )


def storage(data: Path, scratch: Path) -> Iterator[str]:
    for scene in umn.SCENES:
        footage, folder = umn.load(data, scene), scratch / scene
        reference = sbc.fit(footage.reference, folder / "reference")
        asked = sum(map(len, sbc.ingest(footage.queries, folder / "corpus").values()))
        held = sum(item.frames for item in fitted_of(reference).contents.items)
        parts = {"corpus": ("corpus/items", asked)}
        parts["reference"] = "reference", held
        yield f"{scene}, for 90,000 frames of 320x208: " + "; ".join(
            f"{name} {_bytes_in(folder / part) * 90_000 / frames / 1e9:.2f} GB"
            for name, (part, frames) in parts.items()
        )


def rerun(data: Path, scratch: Path) -> Iterator[str]:
    footage, output = umn.load(data, "scene1"), scratch / "results"
    sbc.fit(footage.reference, scratch / "reference")
    written = []
    with metered(scratch) as cluster:
        for _ in range(2):
            cost = cluster.run("score", *footage.queries, "--reference", scratch / "reference", "-o", output)
            written.append({(path, path.stat().st_mtime_ns) for path in output.rglob("*") if path.is_file()})
    new = written[1] - written[0]
    yield f"{cost.tasks} tasks; {len(new)} of {len(written[1])} files written, in {[p.parent.name for p, _ in new]}"


def _files_in(folder: Path) -> int:
    return sum(len(names) for _, _, names in os.walk(folder))


def kills(_: Path, scratch: Path) -> Iterator[str]:
    """Each moment is when a seeded number of the output's files exist, so that load does not shift it."""
    rng, material, same = np.random.default_rng(0), stores.make_material(scratch / "material"), 0
    with Cluster(scratch / "cluster", stores.SMALL_TASKS, workers=2) as cluster:
        cluster.run("fit", material / "normal", "-o", material / "reference")
        for command in stores.COMMANDS:
            cluster.run(*stores.arguments(command, material, scratch / command))
        cases = islice(cycle(product(stores.COMMANDS, ("worker", "client", "scheduler"))), _KILLS)
        for number, (command, victim) in enumerate(cases):
            output, files = scratch / str(number), _files_in(scratch / command)
            moment, client = rng.integers(1, files - 2), cluster.command(*stores.arguments(command, material, output))
            while _files_in(output) < moment and client.is_alive():
                time.sleep(0.005)
            if not client.is_alive():
                raise RuntimeError(f"{command} ended before its file {moment}")
            cluster.strike(victim, client)
            status = client.wait()
            cluster.run(*stores.arguments(command, material, output))
            same += (identical := stores.content(output) == stores.content(scratch / command))
            yield f"{command:<7}{victim:<10}at file {moment} of {files}: status {status}, identical {identical}"
    yield f"{same} of {_KILLS} reruns are bit-identical"


def hosts(_: Path, scratch: Path) -> Iterator[str]:
    yield from on_three_hosts(scratch)


CASES = {
    "kills": kills,
    "rerun": rerun,
    "hosts": hosts,
    "hour": hour,
    "images": images,
    "large reference": large_reference,
    "two workers": two_workers,
    "scheduler": scheduler,
    "storage": storage,
}
