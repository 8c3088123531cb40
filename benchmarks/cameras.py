"""Many cameras at once: on two real workers, on hundreds of simulated threads, and under a real Slurm."""

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

import dask_sbc as sbc
from benchmarks import workloads
from benchmarks.metering import metered
from dask_sbc.cluster.runner import ItemPlan, Subtask, run_job
from dask_sbc.cluster.tasks import Work
from dask_sbc.engine.executor import Call
from dask_sbc.flows.cameras import for_each_camera
from dask_sbc.flows.inputs import Inputs
from dask_sbc.media.source import Source
from dask_sbc.store.folder import Folder
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.writer import writing
from datasets import umn

_REAL_CAMERAS, _CAMERAS, _FILES, _SPANS, _WORKERS, _THREADS = 40, 1000, 3, 4, 4, 256
_DESCRIBE, _SEARCHES, _GATHER = 3.4, [0.07] * 6, 0.4
"""The seconds of the tasks of one span of 3,840 busy frames, from the stages of the benchmark `speed`."""


def forty(data: Path, scratch: Path) -> Iterator[str]:
    """It needs two idle cores."""
    footage = umn.load(data, "scene2")
    reference, frames = sbc.fit(footage.reference[1], scratch / "reference").url, workloads.decoded(footage.queries[1])
    clips = np.array_split(np.stack(list(islice(cycle(frames), 150 * _REAL_CAMERAS + 7))), _REAL_CAMERAS)
    for number, clip in enumerate(clips):
        workloads.encoded(clip, scratch / f"footage/{number}/{number}.mp4", 30)
        shutil.copytree(reference, scratch / f"references/{number}")
    with metered(scratch, 2) as cluster:
        runs = (reference, "warm"), (reference, "one"), (scratch / "references", "each", "--per-folder")
        _, one, each = (
            cluster.run("score", scratch / "footage", "--reference", where, "-o", scratch / name, *more).wall_seconds
            for where, name, *more in runs
        )
    yield f"{_REAL_CAMERAS} cameras with a clip of 5 s each take {each / one:.2f}x the time of the same clips as one"


def _sleep(*arguments: Any) -> list[None]:
    time.sleep(arguments[-1])
    return [None]


def _span(_: list[Any]) -> Call:
    described = Call("describe", _sleep, _DESCRIBE)
    searched = [Call("search", _sleep, described, seconds) for seconds in _SEARCHES]
    return Call("gather", _sleep, searched, _GATHER)


def night(_: Path, scratch: Path) -> Iterator[str]:
    """The real scheduler, job runner, leases and commits, with the graph of `score` as tasks that sleep.

    Each camera has only some minutes of footage, so its fixed costs weigh far more than in a whole night.
    """

    def score(camera: str) -> None:
        sources = [Source(f"{n}.png", "image", str(scratch / f"{camera}-{n}.png"), "") for n in range(_FILES)]
        with (
            writing(Folder.at(scratch / camera), ResultsManifest()) as writer,
            run_job("score", Inputs(sources), writer) as job,
        ):
            plans = [ItemPlan(one, one, [Subtask(None, 1 / _SPANS)] * _SPANS) for one in sources]
            for source, _ in job.map("Composing", Work(_span), plans):
                job.done(source)

    with metered(scratch, _WORKERS, _THREADS // _WORKERS) as cluster, cluster.client.as_current():
        began, cpu, before = time.monotonic(), time.process_time(), cluster.usage()["scheduler"].cpu_seconds
        failed = for_each_camera(map(str, range(_CAMERAS)), score).failed
        seconds, cpu = time.monotonic() - began, time.process_time() - cpu
        scheduler = cluster.usage()["scheduler"].cpu_seconds - before
    work = (_CAMERAS - len(failed)) * _FILES * _SPANS * (_DESCRIBE + sum(_SEARCHES) + _GATHER)
    yield f"{_CAMERAS:,} cameras, {len(failed)} failed: {_THREADS} threads are {work / seconds / _THREADS:.0%} busy"
    yield f"the client uses {cpu / seconds:.0%} of a core, and the scheduler {scheduler / seconds:.0%}"


def slurm(data: Path, scratch: Path) -> Iterator[str]:
    """It needs root, and Debian's slurmctld, slurmd and munge. They run in a network namespace of their own."""
    footage = umn.load(data, "scene1")
    local = sbc.score(footage.queries, sbc.fit(footage.reference, scratch / "ref"), scratch / "local").summary
    command = "score", *footage.queries, "--reference", scratch / "ref", "-o", scratch / "results"
    script = Path(__file__).with_name("run_slurm")
    ran = subprocess.run(
        ["unshare", "--net", script, scratch, sys.executable, *command], capture_output=True, text=True
    )
    if ran.returncode:
        raise RuntimeError(ran.stderr)
    is_same = sbc.open_results(scratch / "results").summary.equals(local)
    yield f"identical to a local run: {is_same}; {ran.stdout.strip()}"


CASES = {"forty": forty, "night": night, "slurm": slurm}
