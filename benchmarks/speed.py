"""Speed beside the peers. Every command is pinned to the same core, and timed by the CPU that all its processes use."""

import json
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, cycle, islice, product
from pathlib import Path

import av
import numpy as np
from PIL import Image

import dask_sbc as sbc
from benchmarks import peers
from benchmarks.timing import Usage, measure, sbc_command, spread
from benchmarks.workloads import decoded, encoded, looped, rescaled
from dask_sbc.cluster.connect import connect
from dask_sbc.store.reference import fitted_of
from datasets import inspection, umn

REPEATS = 3
_HERE = Path(__file__).parent


def copies(paths: Sequence[Path], folder: Path, count: int) -> Path:
    """The same pixels in files that differ, since equal files are one item."""
    folder.mkdir()
    for number, (index, path) in product(range(count), enumerate(paths)):
        target = folder / f"{number}-{index}{path.suffix}"
        if path.suffix == ".png":
            target.write_bytes(path.read_bytes() + target.name.encode())
            continue
        with av.open(path) as source, av.open(target, "w") as output:
            stream, output.metadata["title"] = output.add_stream_from_template(source.streams.video[0]), target.name
            for packet in source.demux(video=0):
                if packet.size:
                    packet.stream = stream
                    output.mux(packet)
    return folder


def further(few: Path, many: Path, reference: Path, output: Path) -> tuple[float, Usage]:
    """The CPU seconds that `many` takes beyond `few`, which leaves out the start of a run."""
    short, long = (
        sbc_command("score", sources, "--reference", reference, "-o", output / sources.name, "--again")
        for sources in (few, many)
    )
    return long.cpu - short.cpu, long


def by_stage(sources: Path, reference: Path, scratch: Path, count: int, unit: str) -> str:
    stages = json.loads(
        measure(sys.executable, "-m", "benchmarks.stages", sources, reference, scratch / "stages").output
    )
    return f"ms for each {unit}: " + ", ".join(f"{stage} {1000 * s / count:.2f}" for stage, s in stages.items())


def video(data: Path, scratch: Path) -> Iterator[str]:
    footage, reference = umn.load(data, "scene2"), scratch / "ref.zarr"
    sbc.score(footage.queries[0], sbc.fit(footage.reference, reference), scratch / "compiled")
    few, many = copies(footage.queries, scratch / "few", 1), copies(footage.queries, scratch / "many", 7)
    frames = sum(map(len, footage.labels.values()))
    np.save(scratch / "grey.npy", np.stack(list(decoded(footage.queries[1], "gray")))[200:400])
    ours, flows, decodes = [], [], []
    for _ in range(REPEATS):
        seconds, usage = further(few, many, reference, scratch / "results")
        ours.append(seconds / (6 * frames))
        flows.append(float(measure(peers.python("farneback"), _HERE / "run_farneback.py", scratch / "grey.npy").output))
        began = time.process_time()
        count = sum(1 for path in footage.queries for _ in decoded(path, "yuv420p"))
        decodes.append((time.process_time() - began) / count)
    yield f"score {spread(1 / np.array(ours), ' frames/s', 0)}, peak {usage.megabytes:.0f} MB"
    yield f"Farnebäck {spread(1 / np.array(flows), ' frames/s', 0)}; we are {spread(np.divide(flows, ours))} as fast"
    share = spread(np.divide(decodes, ours), digits=2)
    yield f"decoding {spread(1 / np.array(decodes), ' frames/s', 0)}; we are {share} as fast"
    yield by_stage(few, reference, scratch, frames, "frame")


def images(data: Path, scratch: Path) -> Iterator[str]:
    bottles, reference = inspection.load(data, "bottle"), scratch / "ref.zarr"
    paths = sorted(bottles.queries.glob("*/*.png"))
    sbc.score(paths[0], paths[1:3], scratch / "compiled")
    few, many = copies(paths[:1], scratch / "few", 1), copies(paths, scratch / "many", 4)
    fits = [sbc_command("fit", bottles.reference, "-o", scratch / f"{number}.zarr") for number in range(REPEATS)]
    (scratch / "0.zarr").rename(reference)
    pretrained = sbc.fit(bottles.reference, scratch / "pretrained.zarr", features="dinov2-small").url
    patchcore = peers.python("patchcore"), _HERE / "run_patchcore.py"
    peer = measure(*patchcore, "fit", scratch / "bank.npy", *sorted(bottles.reference.glob("*.png")))
    fitted, ours, with_network, theirs = json.loads(peer.output.splitlines()[-1]), [], [], []
    for _ in range(2 * REPEATS - 1):  # in turns, since a shared machine's speed drifts
        seconds, usage = further(few, many, reference, scratch / "results")
        ours.append(1000 * seconds / (4 * len(paths) - 1))
        seconds, larger = further(few, bottles.queries, Path(pretrained), scratch / "pretrained-results")
        with_network.append(1000 * seconds / (len(paths) - 1))
        scored = measure(*patchcore, "score", scratch / "bank.npy", *paths[::6])
        theirs.append(1000 * json.loads(scored.output.splitlines()[-1])["image"])
    cpu = np.array([fit.cpu for fit in fits])
    yield f"PatchCore: fit {fitted['fit']:.0f} s, of which the coreset of 1% takes {fitted['coreset']:.0f} s"
    yield f"PatchCore: {spread(theirs, ' ms', 0)} an image"
    yield f"PatchCore's peaks: fit {peer.megabytes:.0f} MB, score {scored.megabytes:.0f} MB"
    yield f"our peaks: fit {fits[0].megabytes:.0f} MB, score {usage.megabytes:.0f} MB"
    yield f"fit {spread(cpu, ' s')}, start-up included: {spread(fitted['fit'] / cpu)} as fast"
    yield f"score {spread(ours, ' ms')} an image: {spread(np.divide(theirs, ours))} as fast"
    ratio = spread(np.divide(theirs, with_network))
    yield f"with dinov2-small {spread(with_network, ' ms')} an image, {larger.megabytes:.0f} MB: {ratio} as fast"
    yield by_stage(bottles.queries, reference, scratch, len(paths), "image")


def larger_reference(data: Path, scratch: Path) -> Iterator[str]:
    hall, lawn = umn.load(data, "scene2"), umn.load(data, "scene1")
    distinct = [*hall.reference, *hall.queries[::2], *lawn.reference, *lawn.queries, data / "pets09/vtest.avi"]
    small = fitted_of(sbc.fit(hall.reference[1], scratch / "small")).contents
    large = fitted_of(sbc.fit(distinct, scratch / "large", root=data)).contents
    times = large.shards[-1].stop / small.shards[-1].stop
    few, many = copies(hall.queries[1:2], scratch / "few", 1), copies(hall.queries[1:2], scratch / "many", 4)
    ratios = [
        np.divide(*(further(few, many, scratch / name, scratch / "results")[0] for name in ("large", "small")))
        for _ in range(REPEATS)
    ]
    yield f"{times:.1f}x the cells, in {len(large.shards)} shards: {spread(ratios, digits=2)} the time for each frame"


def worst_cases(data: Path, scratch: Path) -> Iterator[str]:
    footage = umn.load(data, "scene2")
    usual = np.stack(list(decoded(footage.queries[1]))[:512])
    queries = {
        "usual": usual,
        "noise": np.random.default_rng(0).integers(256, size=usual.shape, dtype=np.uint8),
        "another scene": np.stack(list(decoded(data / "pets09/vtest.avi", width=320, height=208))[:512]),
    }
    reference, seconds = sbc.fit(footage.reference, scratch / "ref.zarr"), {}
    with connect():
        for name, frames in [("warming up", usual[:64]), *queries.items()]:
            np.save(scratch / f"{name}.npy", frames)
            began = time.process_time()
            sbc.score(scratch / f"{name}.npy", reference, scratch / "results")
            seconds[name] = time.process_time() - began
    yield ", ".join(f"{name} {seconds[name] / seconds['usual']:.2f}x the usual time" for name in list(queries)[1:])


def _decoding_seconds(path: Path) -> float:
    began = time.process_time()
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_count = 1
        deque(container.decode(video=0), maxlen=0)
    return time.process_time() - began


def full_hd(data: Path, scratch: Path) -> Iterator[str]:
    frames = decoded(data / "pets09/vtest.avi", width=1920, height=1080)
    normal, query = encoded(islice(frames, 200), scratch / "normal.mp4", 10), encoded(frames, scratch / "hd.mp4", 10)
    fit = sbc_command("fit", normal, "-o", scratch / "ref.zarr")
    few, many, ratios = copies([query], scratch / "few", 1), copies([query], scratch / "many", 4), []
    for _ in range(REPEATS):
        seconds, score = further(few, many, scratch / "ref.zarr", scratch / "results")
        ratios.append(3 * _decoding_seconds(query) / seconds)
    yield f"score is {spread(ratios, digits=2)} as fast as decoding alone"
    yield f"worker, scheduler and client peak at: fit {fit.megabytes:.0f} MB, score {score.megabytes:.0f} MB"


def still(data: Path, scratch: Path) -> Iterator[str]:
    """Two minutes of UMN scene 2, and the same with nine tenths replaced by the empty hall under a camera's noise."""
    footage, rng = umn.load(data, "scene2"), np.random.default_rng(0)
    busy = list(islice(cycle(frame for path in footage.queries for frame in decoded(path)), 3600))
    hall = np.median(busy[::40], axis=0)
    empty = ((hall + rng.normal(0, 2, (*hall.shape[:2], 1))).clip(0, 255).astype(np.uint8) for _ in busy[360:])
    reference = Path(sbc.fit(footage.reference, scratch / "ref.zarr").url)
    clips = encoded(busy, scratch / "busy.mp4", 30), encoded(chain(busy[:360], empty), scratch / "still.mp4", 30)
    clips = [copies([clip], clip.with_suffix(""), count) for clip, count in zip(clips, (3, 12), strict=True)]
    few, ratios = encoded(busy[:8], scratch / "few.mp4", 30), []
    for _ in range(REPEATS):
        ratios.append(4 * np.divide(*(further(few, clip, reference, scratch / "results")[0] for clip in clips)))
    yield f"still nine tenths of the time: {spread(ratios)} as fast as busy"


def quiet_hours(data: Path, target: Path, hours: float, seed: int = 0) -> Path:
    """UMN's hall at 128 x 64 and 5 frames/s. It is busy for a minute in ten, and else empty under a camera's noise."""
    paths, rng = umn.load(data, "scene2").reference, np.random.default_rng(seed)
    busy = [frame for path in paths for frame in islice(decoded(path, width=128, height=64), 0, None, 6)]
    hall, passing = np.median(busy, axis=0), cycle(busy + busy[::-1])
    frames = (next(passing) if n % 3000 < 300 else hall for n in range(round(hours * 18_000)))
    return encoded(((one + rng.normal(0, 2, (64, 128, 1))).clip(0, 255).astype(np.uint8) for one in frames), target, 5)


def quiet(data: Path, scratch: Path) -> Iterator[str]:
    days, night = (quiet_hours(data, scratch / f"{seed}.mp4", 3, seed) for seed in (0, 1))
    sbc_command("fit", quiet_hours(data, scratch / "short.mp4", 0.02), "-o", scratch / "compiled")
    fit = sbc_command("fit", days, "-o", scratch / "ref.zarr").cpu
    score = sbc_command("score", night, "--reference", scratch / "ref.zarr", "-o", scratch / "results").cpu
    yield f"three hours: fit takes {fit / score:.2f}x the time of score (at {3 * 3600 / score:.0f}x real time)"
    yield f"{len(sbc.open_results(scratch / 'results').events)} events in the same footage under other noise"


def long_stream(data: Path, scratch: Path) -> Iterator[str]:
    footage, size = umn.load(data, "scene1"), (128, 80)
    query, reference = rescaled(footage.queries, scratch / "query.mp4", *size), scratch / "ref.zarr"
    sbc.score(query, sbc.fit(rescaled(footage.reference, scratch / "normal.mp4", *size), reference), scratch / "first")
    streams = (looped(query, scratch / f"{seconds}.ts", seconds) for seconds in (120, 1200))
    short, long = (sbc_command("score", path, "--reference", reference, "-o", path.with_suffix("")) for path in streams)
    yield f"ten times the length of a TS file takes {long.cpu / short.cpu:.1f}x the CPU time"


_BARE_CLUSTER = """
import av, dask.array, distributed, numba, pandas, scipy.ndimage, skimage.measure, zarr
loopback = dict(host="127.0.0.1", protocol="tcp://", dashboard_address="127.0.0.1:0")
with distributed.LocalCluster(processes=False, **loopback) as cluster:
    distributed.Client(cluster).close()
"""


def start_up(_: Path, scratch: Path) -> Iterator[str]:
    for name, seed in ("a", 0), ("b", 1):
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(64, 64), dtype=np.uint8)).save(
            scratch / f"{name}.png"
        )
    sbc.score(scratch / "b.png", sbc.fit(scratch / "a.png", scratch / "ref.zarr"), scratch / "results")
    helps = [sbc_command("--help").wall - measure(sys.executable, "-c", "").wall for _ in range(REPEATS)]
    yield f"--help takes {spread(helps, ' s', 2)} more than a bare interpreter"
    one = ("score", scratch / "b.png", "--reference", scratch / "ref.zarr", "-o", scratch / "results", "--again")
    runs = np.array(
        [(sbc_command(*one).wall, measure(sys.executable, "-c", _BARE_CLUSTER).wall) for _ in range(REPEATS)]
    )
    ratio = spread(runs[:, 0] / runs[:, 1], digits=2)
    yield f"one small image takes {spread(runs[:, 0], ' s')}: {ratio} the imports and a bare cluster"


CASES = {
    "video": video,
    "images": images,
    "larger reference": larger_reference,
    "worst cases": worst_cases,
    "1080p": full_hd,
    "still": still,
    "quiet": quiet,
    "long stream": long_stream,
    "start-up": start_up,
}
