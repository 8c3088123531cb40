"""What a store costs as it grows: the time to add an item, its files and its bytes."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

import dask_sbc as sbc
from benchmarks import workloads
from benchmarks.timing import Usage, sbc_command, spread
from dask_sbc.store.folder import Folder
from dask_sbc.store.result_tables import write_tables
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.writer import writing
from datasets import umn

_ITEMS, _SCORED, _MINUTES, _FPS = 200_000, 2000, 10, 30
_CLIPS = 300, 5000


def _contents(folder: Path) -> tuple[int, int]:
    """The number of files, and their bytes."""
    sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
    return len(sizes), sum(sizes)


def _multiply(store: Folder) -> None:
    """Enter the scored rows again under other names, with commits as often as a run makes them."""
    with writing(store, ResultsManifest()) as writer:
        scored = list(writer.manifest.scored.values())
        for turn in range(1, _ITEMS // len(scored)):
            for row in scored:
                item = msgspec.structs.replace(
                    row.item, source=replace(row.item.source, name=f"{turn}/{row.item.name}")
                )
                writer.manifest.scored[item.name] = msgspec.structs.replace(row, item=item)
            writer.commit()
        write_tables(store, writer.manifest)


def _cost_ratios(pairs: Iterable[Iterable[Usage]]) -> list[str]:
    """Of the first run of each pair against the second: in CPU time, and in memory."""
    costs = [np.divide(*((run.cpu, run.megabytes) for run in runs)) for runs in pairs]
    return [spread(ratios, digits=2) for ratios in np.transpose(costs)]


def one_more(_: Path, scratch: Path) -> Iterator[str]:
    reference = sbc.fit(workloads.crops(scratch / "normal", 50, 32, seed=0), scratch / "reference").url
    sbc.score(workloads.crops(scratch / "many", _SCORED, 32, seed=1), reference, large := scratch / "large")
    files, size = _contents(large)
    yield f"{_SCORED:,} images of 32x32: {files / _SCORED:.3f} files and {size / _SCORED:.0f} bytes each"
    _multiply(Folder.at(large))
    pairs = []
    for number, path in enumerate(sorted(workloads.crops(scratch / "new", 5, 32, seed=2).iterdir())):
        path = path.rename(path.with_name(f"{2 * number}-new.png"))
        shutil.rmtree(scratch / "empty", ignore_errors=True)
        outputs = large, scratch / "empty"
        pairs.append([sbc_command("score", path, "--reference", reference, "-o", output) for output in outputs])
    cpu, memory = _cost_ratios(pairs)
    yield f"one more in {len(sbc.open_results(large)):,}, against an empty store: {cpu} the CPU, {memory} the memory"


def _appends(references: Sequence[str], sources: Iterable[Path]) -> str:
    """The ratios of what it costs to append each source to the first reference and to the second."""
    pairs = ([sbc_command("fit", path, "-o", one, "--append") for one in references] for path in sources)
    return "{} the CPU, {} the memory".format(*_cost_ratios(pairs))


def large_reference(_: Path, scratch: Path) -> Iterator[str]:
    """The smaller reference is of the size from which calibration takes a sample, and so costs no more."""
    small = sbc.fit(workloads.crops(scratch / "few", _SCORED, 16, seed=0, noise=2), scratch / "small").url
    large = sbc.fit(workloads.crops(scratch / "many", _ITEMS, 16, seed=1, noise=2), scratch / "large").url
    new = sorted(workloads.crops(scratch / "new", 5, 16, seed=2, noise=2).iterdir())
    new = [path.rename(path.with_name(f"new-{path.name}")) for path in new]
    cpu = _cost_ratios(
        [sbc_command("score", path, "--reference", one, "-o", f"{one}-{path.stem}") for one in (large, small)]
        for path in new
    )[0]
    yield f"against {_SCORED:,} images, a reference of {_ITEMS:,} takes"
    yield f"  to score one: {cpu} the CPU"
    yield f"  to append one: {_appends([large, small], new)}"


def many_clips(_: Path, scratch: Path) -> Iterator[str]:
    small, large = (
        sbc.fit(workloads.passers(scratch / str(count), count, count), scratch / f"{count}.zarr").url
        for count in _CLIPS
    )
    new = sorted(workloads.passers(scratch / "new", 5, 0).iterdir())
    yield f"to append one clip to {_CLIPS[1]:,}, against {_CLIPS[0]}: {_appends([large, small], new)}"


def hour(data: Path, scratch: Path) -> Iterator[str]:
    """The quiet footage is a query up to its escape. Both are played forwards and backwards, so that no cut shows."""
    footage = umn.load(data, "scene2")
    reference = sbc.fit(footage.reference, scratch / "reference")
    clips = [list(workloads.decoded(path)) for path in footage.queries]
    calm = (
        clip[: np.count_nonzero(footage.labels[path.name] == umn.NORMAL)]
        for clip, path in zip(clips, footage.queries, strict=True)
    )
    for name, keep, frames in ("all of it", "all", list(chain(*clips))), ("quiet", "events", max(calm, key=len)):
        piece = workloads.encoded([*frames, *frames[-2:0:-1]], scratch / f"{keep}-piece.mp4", _FPS)
        video = workloads.looped(piece, scratch / f"{keep}.mp4", 60 * _MINUTES, _FPS)
        events = len(sbc.score(video, reference, scratch / keep, keep=keep).events)
        files, size = (total * 60 / _MINUTES for total in _contents(scratch / keep))
        yield f"{name}, --keep {keep}: {events} events in {_MINUTES} minutes"
        yield f"  for an hour: {files:.0f} files, {size / 1e6:.1f} MB"


CASES = {"one more": one_more, "large reference": large_reference, "many clips": many_clips, "hour": hour}
