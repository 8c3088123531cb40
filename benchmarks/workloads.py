"""Large inputs that are cheap to make."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image
from scipy import ndimage
from skimage import data as photographs

FPS = 25


def rescaled(sources: Sequence[Path], target: Path, width: int, height: int) -> Path:
    """The sources end to end, in H.264 with a key frame every two seconds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(target), "w") as output:
        stream = output.add_stream("libx264", FPS, {"preset": "veryfast", "g": str(2 * FPS), "bf": "0"})
        stream.width, stream.height = width, height
        for source in sources:
            with av.open(str(source)) as container:
                for frame in container.decode(video=0):
                    pixels = frame.to_ndarray(width=width, height=height, format="rgb24")
                    output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        output.mux(stream.encode(None))
    return target


def looped(source: Path, target: Path, seconds: int) -> Path:
    """A video from `rescaled`, repeated without being encoded again."""
    with av.open(str(source)) as container, av.open(str(target), "w") as output:
        stream = output.add_stream_from_template(container.streams.video[0])
        packets = [(bytes(packet), packet.is_keyframe) for packet in container.demux(video=0) if packet.size]
        for number in range(seconds * FPS):
            content, is_key = packets[number % len(packets)]
            packet = av.Packet(content)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, FPS), is_key
            packet.pts, packet.dts, packet.duration = number, number, 1
            output.mux(packet)
    return target


def crops(folder: Path, count: int, side: int, seed: int) -> Path:
    folder.mkdir()
    gravel = photographs.gravel()
    for number, (y, x) in enumerate(np.random.default_rng(seed).integers(len(gravel) - side, size=(count, 2))):
        Image.fromarray(gravel[y : y + side, x : x + side]).save(folder / f"{number}.png")
    return folder


def pans(folder: Path, count: int, frames: int, seed: int) -> list[Path]:
    """Grey clips of 320x208 that pan over one texture. Every cell changes, so the index is at its largest."""
    folder.mkdir()
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(1024, 1024)), 2, mode="wrap")
    texture = np.tile(np.clip(128 + 45 * texture / texture.std(), 0, 255).astype(np.uint8), (2, 2))
    paths = [folder / f"{number:03}.npy" for number in range(count)]
    for path, (y, x) in zip(paths, 4 * np.random.default_rng(seed).integers(256, size=(count, 2)), strict=True):
        np.save(path, np.stack([texture[y : y + 208, (x + 2 * t) % 1024 :][:, :320] for t in range(frames)]))
    return paths
