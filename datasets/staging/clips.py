"""Stretches of video, read and written as pictures."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import av
from PIL import Image

from datasets.editing import ENCODING


class Stretch(NamedTuple):
    """Frames of a file in the data folder."""

    path: str
    start: int = 0
    stop: int | None = None

    def read(self, data: Path) -> list[Image.Image]:
        with av.open(data / self.path) as container:
            frames = islice(container.decode(video=0), self.start, self.stop)
            return [Image.fromarray(frame.to_ndarray(format="rgb24")) for frame in frames]


def write(path: Path, pictures: Iterable[Image.Image], fps: int, crf: int) -> None:
    """Encode as H.264. A `crf` of 0 loses nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", fps, {"crf": str(crf), **ENCODING})
        stream.codec_context.thread_count = 1  # or the pixels would depend on the number of cores
        for number, picture in enumerate(pictures):
            if number == 0:
                stream.codec_context.width, stream.codec_context.height = picture.size
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode(None))
