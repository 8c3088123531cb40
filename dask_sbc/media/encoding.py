"""Writing pictures and clips."""

import io
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import av
import numpy as np
from PIL import Image


def picture_bytes(rgb: np.ndarray, file_format: str) -> bytes:
    file = io.BytesIO()
    Image.fromarray(rgb).save(file, file_format, quality=88)
    return file.getvalue()


def clip_bytes(frames: Iterable[np.ndarray], fps: float) -> bytes:
    """An MP4 file that browsers play. H.264 needs even sides, so an odd last row or column is repeated."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        options = {"crf": "21", "preset": "veryfast", "threads": "1"}
        stream: Any = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        for number, rgb in enumerate(frames):
            even = np.pad(rgb, [(0, rgb.shape[0] % 2), (0, rgb.shape[1] % 2), (0, 0)], "edge")
            if number == 0:
                encoder = stream.codec_context
                encoder.height, encoder.width, encoder.pix_fmt = *even.shape[:2], "yuv420p"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, format="rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()
