"""Where the CPU time of `score` goes: `python -m benchmarks.stages SRC REF RESULTS` prints seconds as JSON."""

import json
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import dask_sbc as sbc
from dask_sbc.cluster import probing
from dask_sbc.cluster.connect import connect
from dask_sbc.composition import reference_index as index
from dask_sbc.composition import search
from dask_sbc.detection import fusion, observation
from dask_sbc.engine import composer, grid
from dask_sbc.engine import sources as engine_sources
from dask_sbc.flows.scoring import packing
from dask_sbc.store.parts import ResultPart

seconds: Counter[str] = Counter()
_inside = threading.local()


def timed(
    stage: str, function: Callable[..., Any], clock: Callable[[], float] = time.thread_time
) -> Callable[..., Any]:
    """Charge a function's time to a stage, less that of the timed functions that it calls."""

    def wrapper(*arguments: Any, **options: Any) -> Any:
        outer, _inside.stage, began = getattr(_inside, "stage", None), stage, clock()
        try:
            return function(*arguments, **options)
        finally:
            spent, _inside.stage = clock() - began, outer
            seconds[stage] += spent
            if outer:
                seconds[outer] -= spent

    return wrapper


def main(sources: str, reference: str, output: str) -> None:
    read = engine_sources.FrameSelection.read

    def timed_read(selection: engine_sources.FrameSelection) -> Iterator[Any]:
        frames, step = read(selection), timed("decode", next)
        while (frame := step(frames, None)) is not None:
            yield frame

    engine_sources.FrameSelection.read = timed_read
    for stage, owner, names in (
        ("decode", probing, ["probe"]),
        ("describe", grid.Chunk, ["cells"]),
        ("describe", grid, ["describe_windows"]),
        ("channels", observation.Observer, ["advance"]),
        ("channels", composer.ChannelScorer, ["describe"]),
        ("channels", fusion.VideoFusion, ["combine"]),
        ("look up", index.ReferenceIndex, ["search"]),  # with the null model, and choosing the seeds
        ("grow", search, ["grow_regions", "nearby_shifts"]),
        ("gather", search, ["refine"]),
        ("gather", index.ReferenceIndex, ["gather", "irregularity"]),
    ):
        for name in names:
            setattr(owner, name, timed(stage, getattr(owner, name)))
    # Zarr writes on threads of its own. On one core with one task at a time, the process's clock sees them.
    packing.write_shard = timed("write", packing.write_shard, time.process_time)
    ResultPart.of, ResultPart.write = timed("write", ResultPart.of), timed("write", ResultPart.write)
    with connect():
        sbc.score(sources, reference, output)
        seconds.clear()
        began = time.process_time()
        sbc.score(sources, reference, output, again=True)
        seconds["Dask and the rest"] = time.process_time() - began - seconds.total()
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
