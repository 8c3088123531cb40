"""Seeded makers of small images, clips, video files and models."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image
from scipy import ndimage

from dask_sbc.composition.features import DESCRIPTORS
from dask_sbc.composition.index import fit_key_model, neighbourhoods
from dask_sbc.composition.model import WIDTHS, Encoder, Model, NullModel
from dask_sbc.composition.reference_index import ReferenceIndex
from dask_sbc.composition.shard import Segment, build_shard

DIMENSIONS = 16


def image(seed, height=48, width=64):
    """A colour texture in which no two places look alike."""
    noise = np.random.default_rng(seed).normal(size=(height, width, 3))
    texture = ndimage.gaussian_filter(noise, (1.5, 1.5, 0.7)) + 2 * ndimage.gaussian_filter(noise, (4, 4, 0.7))
    return np.clip(128 + 45 * texture / texture.std(), 0, 255).astype(np.uint8)


def clip(seed, frames=16, height=32, width=48):
    """A colour texture that keeps changing, so that no two moments look alike."""
    noise = np.random.default_rng(seed).normal(size=(frames, height, width, 3))
    texture = ndimage.gaussian_filter(noise, (1.5, 2, 2, 0.7))
    return np.clip(128 + 45 * texture / texture.std(), 0, 255).astype(np.uint8)


def weave(seed, defect=False):
    """One pattern under fresh noise."""
    y, x = np.mgrid[:64, :96]
    picture = (
        128 + 40 * np.sin(x * np.pi / 4) * np.sin(y * np.pi / 4) + np.random.default_rng(seed).normal(0, 4, x.shape)
    )
    if defect:
        picture[20:28, 60:76] = 20
    return picture.astype(np.uint8)


def walking(seed, frames=100, intruder=None):
    """A square crosses a fixed scene. The intruder flashes and jumps about at x = 60..80."""
    rng = np.random.default_rng(seed)
    clip = np.repeat(image(0, 48, 96)[None] // 2 + 40, frames, axis=0).astype(float)
    speed = rng.uniform(1.6, 2.2)
    for t in range(frames):
        x, y = int(t * speed + 14 * seed) % 104 - 8, 32 + seed % 4
        clip[t, y : y + 10, max(x, 0) : max(x + 8, 0)] = 230
        if intruder and intruder[0] <= t < intruder[1]:
            y, x = rng.integers(4, 12), rng.integers(60, 70)
            clip[t, y : y + 10, x : x + 10] = 255 * (t % 2)
    return np.clip(clip + rng.normal(0, 1, clip.shape), 0, 255).astype(np.uint8)


def take(seed, frames=100):
    """One fixed camera, and blobs that wander before it."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:64, :96]
    clip = np.repeat(image(0, 64, 96)[None] * 0.6 + 50, frames, axis=0)
    for _ in range(4):
        speed, phase, shade = rng.uniform(0.03, 0.09, 2), rng.uniform(0, 7, 2), rng.choice([10, 245])
        for t in range(frames):
            centre = np.array([32, 48]) + np.array([22, 38]) * np.sin(speed * t + phase)
            cover = np.clip(7 - np.hypot(y - centre[0], x - centre[1]), 0, 1)[..., None]
            clip[t] += cover * (shade - clip[t])
    return clip.astype(np.uint8)


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write_video(path, frames, fps=25, codec="libx264", options=None, container_options=None):
    """Encode with a key frame every 8 frames, and B-frames between them. The codec ffv1 is lossless."""
    path.parent.mkdir(parents=True, exist_ok=True)
    usual = {"ffv1": {}, "libx264": {"g": "8", "bf": "2", "b_strategy": "0"}}.get(codec, {"g": "8", "bf": "2"})
    with av.open(str(path), "w", container_options=container_options or {}) as container:
        stream = container.add_stream(codec, Fraction(fps), options=usual | (options or {}))
        encoder = stream.codec_context
        encoder.height, encoder.width = frames.shape[1:3]
        encoder.pix_fmt = "bgr0" if codec == "ffv1" else "yuv420p"
        encoder.thread_count = 1
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        container.mux(stream.encode(None))
    return path


def frame_start(stream, share):
    """The offset of the first frame that begins after this share of a TS."""
    packets = range(int(len(stream) * share) // 188 * 188, len(stream), 188)
    return next(offset for offset in packets if stream.startswith(b"\x47\x41\x00", offset))


def descriptors(rng, *shape):
    return np.clip(rng.normal(128, 35, (*shape, DIMENSIONS)), 0, 255).astype(np.uint8)


def noisy(rng, cells, sigma):
    return np.clip(np.rint(cells + rng.normal(0, sigma, cells.shape)), 0, 255).astype(np.uint8)


def descriptor_for(temporal):
    return DESCRIPTORS["video" if temporal else "image"]


def model(temporal):
    """A model of `descriptors`, with three kinds of cell."""
    rng, taps = np.random.default_rng(0), descriptor_for(temporal).taps
    sample = descriptors(rng, 6, 12, 12)
    means, deviations = rng.normal(128, 10, (3, DIMENSIONS)), rng.uniform(30, 40, (3, DIMENSIONS))
    return Model(
        Encoder(np.eye(DIMENSIONS, dtype=np.float32), np.zeros(DIMENSIONS, np.float32)),
        NullModel(np.array([0.5, 0.3, 0.2]), means, deviations**2),
        fit_key_model(neighbourhoods(sample, np.argwhere(np.ones(sample.shape[:3])), taps), taps),
        rng.dirichlet(np.full(len(WIDTHS), 3), 3),
        np.full(3, 30, np.float32),
    )


def index(references, temporal):
    """One shard for each volume of descriptors."""
    made = model(temporal)
    shards = [build_shard([Segment(i, False, 0, cells)], made.null, made.keys) for i, cells in enumerate(references)]
    shapes = np.array([cells.shape[:3] for cells in references])
    return ReferenceIndex(descriptor_for(temporal), made, (shapes, 1), len(shards), shards.__getitem__)


def collage(rng, references, shape, pieces=6, sigma=3):
    """Unrelated descriptors, over which noisy boxes of the references are pasted."""
    query = descriptors(rng, *shape)
    for _ in range(pieces):
        source = references[rng.integers(len(references))]
        largest = np.minimum(shape, source.shape[:3])
        size = rng.integers((largest + 1) // 2, largest + 1)
        to, of = (
            tuple(map(slice, at := rng.integers(np.subtract(whole, size) + 1), at + size))
            for whole in (shape, source.shape[:3])
        )
        query[to] = noisy(rng, source[of], sigma)
    return query
