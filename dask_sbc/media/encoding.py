"""Encoding RGB arrays as image files and MP4 clips."""

import io
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import av
import numpy as np
from PIL import Image

_TIME_BASE = Fraction(1, 90_000)
_BT601 = 6  # FFmpeg converts RGB with this matrix; without the tag, players assume BT.709 for large frames


def picture_bytes(rgb: np.ndarray, file_format: str) -> bytes:
    file = io.BytesIO()
    Image.fromarray(rgb).save(file, file_format, quality=88)
    return file.getvalue()


def clip_bytes(frames: Iterable[np.ndarray], fps: float) -> bytes:
    file = io.BytesIO()
    write_clip(file, frames, fps)
    return file.getvalue()


def write_clip(
    file: str | io.BytesIO, frames: Iterable[np.ndarray], fps: float, crf: int = 21, times: np.ndarray | None = None
) -> None:
    """Write an MP4 file that browsers play. H.264 needs even sides, so an odd last row or column is repeated.

    A lower `crf` gives a higher quality. `times` gives each frame's start in seconds, if they are unevenly spaced.
    """
    with av.open(file, "w", format="mp4") as container:
        options = {"crf": str(crf), "preset": "veryfast", "threads": "1"}
        stream: Any = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        encoder = stream.codec_context
        encoder.pix_fmt, encoder.colorspace = "yuv420p", _BT601
        if times is not None:
            encoder.time_base = _TIME_BASE
        for number, rgb in enumerate(frames):
            even = np.pad(rgb, [(0, rgb.shape[0] % 2), (0, rgb.shape[1] % 2), (0, 0)], "edge")
            if number == 0:
                encoder.height, encoder.width = even.shape[:2]
            frame = av.VideoFrame.from_ndarray(even, format="rgb24")
            if times is not None:
                frame.pts, frame.time_base = round(times[number] / _TIME_BASE), _TIME_BASE
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
