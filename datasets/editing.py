"""Reading, altering and writing the footage of which copies are made."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image, ImageDraw, ImageOps

ENCODING = {"preset": "veryfast", "x264-params": "cpu-independent=1"}
"""With its AVX-512 code, x264 gives other pixels from run to run."""


class Clip(NamedTuple):
    name: str
    fps: int
    frames: Sequence[np.ndarray]


def read(path: Path, name: str) -> Clip:
    with av.open(path) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return Clip(f"{name}.mp4", round(float(container.streams.video[0].average_rate)), frames)


def write(path: Path, frames: Sequence[np.ndarray], fps: int, crf: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", fps, {"crf": str(crf), **ENCODING})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.thread_count = 1  # or the pixels would depend on the number of cores
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))


def crop(frame: np.ndarray, rng: np.random.Generator) -> tuple[slice, ...]:
    """Rows and columns to keep, an even number of each. Half of the crops keep the aspect."""
    size = np.array(frame.shape[:2])
    kept = 2 * np.ceil(size * rng.uniform(0.7, 0.95, rng.integers(1, 3)) / 2).astype(int)
    return tuple(
        slice(first, first + length) for first, length in zip(rng.integers(size - kept + 1), kept, strict=True)
    )


def branded(frame: np.ndarray, size: tuple[int, int], bars: bool = False) -> np.ndarray:
    """The frame at this width and height, stretched or between bars, brighter and with a logo."""
    width, height = size
    picture = Image.fromarray(frame)
    picture = ImageOps.pad(picture, size) if bars else picture.resize(size)
    picture = picture.point(lambda value: min(255, round(1.1 * value + 15)))
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0.72 * width, 0.05 * height, 0.96 * width, 0.2 * height), fill=(200, 30, 30))
    draw.text((0.75 * width, 0.06 * height), "LOGO", font_size=height / 11)
    return np.asarray(picture)
