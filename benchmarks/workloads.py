"""Large inputs that are cheap to make."""

from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np
from PIL import Image
from scipy import ndimage
from skimage import data as photographs

from datasets.editing import ENCODING

FPS = 25


def decoded(path: Path, form: str = "rgb24", **size: int) -> Iterator[np.ndarray]:
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_count = 1
        yield from (frame.to_ndarray(format=form, **size) for frame in container.decode(video=0))


def encoded(frames: Iterable[np.ndarray], target: Path, fps: int = FPS) -> Path:
    """H.264 with a key frame every two seconds, as cameras write it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(target), "w") as output:
        stream = output.add_stream("libx264", fps, {"g": str(2 * fps), "bf": "0", **ENCODING})
        for number, pixels in enumerate(frames):
            if not number:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        output.mux(stream.encode(None))
    return target


def rescaled(sources: Sequence[Path], target: Path, width: int, height: int) -> Path:
    """The sources end to end."""
    return encoded((frame for source in sources for frame in decoded(source, width=width, height=height)), target)


def looped(source: Path, target: Path, seconds: int, fps: int = FPS) -> Path:
    """A video from `encoded`, repeated without being encoded again."""
    return spliced([source], target, seconds, fps)


def spliced(sources: Sequence[Path], target: Path, seconds: int, fps: int = FPS) -> Path:
    """Videos of one size from `encoded`, end to end and repeated, without being encoded again."""
    packets = {}
    for source in set(sources):
        with av.open(str(source)) as container:
            packets[source] = [(bytes(one), one.is_keyframe) for one in container.demux(video=0) if one.size]
    target.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(sources[0])) as container, av.open(str(target), "w") as output:
        stream = output.add_stream_from_template(container.streams.video[0])
        in_turn = cycle(packet for source in sources for packet in packets[source])
        for number, (content, is_key) in enumerate(islice(in_turn, seconds * fps)):
            packet = av.Packet(content)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, fps), is_key
            packet.pts, packet.dts, packet.duration = number, number, 1
            output.mux(packet)
    return target


def crops(folder: Path, count: int, side: int, seed: int, noise: int = 0) -> Path:
    """With `noise`, in grey levels, no two are copies."""
    folder.mkdir()
    gravel, rng = photographs.gravel(), np.random.default_rng(seed)
    for number, (y, x) in enumerate(rng.integers(len(gravel) - side, size=(count, 2))):
        crop = gravel[y : y + side, x : x + side] + rng.integers(noise + 1, size=(side, side))
        Image.fromarray(crop.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
    return folder


def passers(folder: Path, count: int, seed: int) -> Path:
    """Grey clips of 48x32 and 20 frames, in each of which a square crosses one noisy scene."""
    folder.mkdir()
    scene, rng = photographs.gravel()[:32, :48] // 2, np.random.default_rng(seed)
    for number in range(count):
        clip, y = scene + rng.integers(4, size=(20, *scene.shape), dtype=np.uint8), rng.integers(8, 16)
        for t, frame in enumerate(clip):
            frame[y : y + 8, 2 * t : 2 * t + 8] = 220
        np.save(folder / f"{seed}-{number}.npy", clip)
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
