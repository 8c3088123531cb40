"""The engine on arrays: `predict` beside `score`, and the memory of a long stream."""

import sys
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

import dask_sbc as sbc
from benchmarks.speed import REPEATS, copies, decoded, further
from benchmarks.timing import measure, spread
from datasets import inspection, umn

_FPS, _SIZE = 25, {"width": 128, "height": 80}


def predict(data: Path, scratch: Path) -> Iterator[str]:
    bottles, reference = inspection.load(data, "bottle"), scratch / "ref.zarr"
    paths = sorted(bottles.queries.glob("*/*.png"))
    sbc.score(paths[0], sbc.fit(bottles.reference, reference), scratch / "compiled")
    few, many = copies(paths[:1], scratch / "few", 1), copies(paths, scratch / "many", 4)
    ours, batch = [], []
    for _ in range(REPEATS):
        ours.append(1000 * float(measure(sys.executable, "-m", __name__, "predict", reference, *paths).output))
        batch.append(1000 * further(few, many, reference, scratch / "results")[0] / (4 * len(paths) - 1))
    yield f"{spread(ours, ' ms')} an image, decoding included: {spread(np.divide(ours, batch), digits=2)} score's"


def stream(data: Path, scratch: Path) -> Iterator[str]:
    footage = umn.load(data, "scene1")
    normal = {path.name: np.stack(list(decoded(path, **_SIZE))) for path in footage.reference}
    sbc.fit(normal, scratch / "ref.zarr", source_fps=_FPS)
    _, minute, hour = (  # the first run may have kernels to compile
        measure(sys.executable, "-m", __name__, "stream", scratch / "ref.zarr", footage.queries[0], seconds)
        for seconds in (60, 60, 3600)
    )
    ratio = hour.megabytes / minute.megabytes
    yield f"an hour, with {int(hour.output)} events, peaks at {hour.megabytes:.0f} MB: {ratio:.2f}x a minute"


def _predict(reference: str, *paths: str) -> float:
    detector = sbc.Detector(reference)
    detector.predict(np.asarray(Image.open(paths[0])))
    began = time.process_time()
    for path in paths:
        detector.predict(np.asarray(Image.open(path))).events  # noqa: B018 - they are found when asked for
    return (time.process_time() - began) / len(paths)


def _stream(reference: str, clip: str, seconds: str) -> int:
    frames = islice(cycle(decoded(Path(clip), **_SIZE)), int(seconds) * _FPS)
    return sum(1 for _ in sbc.Detector(reference).stream(frames, _FPS))


CASES = {"predict": predict, "stream": stream}

if __name__ == "__main__":
    print({"predict": _predict, "stream": _stream}[sys.argv[1]](*sys.argv[2:]))
