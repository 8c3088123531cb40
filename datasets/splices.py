"""Compilations with known copies in them, made from UMN, Weizmann and PETS 2009 S2.L1 (Ferryman and Shahrokni,
© University of Reading; layout: pets09/vtest.avi).

Protocol: the reference is UMN's reference takes, the first half of PETS, and the clips of five Weizmann people.
Spans of 2 to 5 s, starting at any frame, are spliced between other takes of the same cameras. Every compilation is
brightened, given a logo and encoded at CRF 30. Three keep their source's shape and rate, with PETS at half size;
the others mix all sources at another size and rate, with black bars or stretched. A span is found if a row has its
source, an offset within 0.2 s at its middle and an intersection over union of at least 0.7. Any other row is false.

The same spans can be cropped to 70 to 95% of each side, anywhere in the picture, or played at 0.5 to 2 times their
speed. The takes between them are then edited in the same way.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image, ImageDraw, ImageOps

from datasets import weizmann


class Clip(NamedTuple):
    name: str
    fps: int
    frames: Sequence[np.ndarray]


class Copy(NamedTuple):
    query: str
    start: float
    end: float
    reference: str
    reference_start: float
    speed: float = 1.0


class _Recipe(NamedTuple):
    cameras: tuple[str, ...]
    size: tuple[int, int]
    fps: int
    bars: bool = False


_RECIPES = {
    "umn.mp4": _Recipe(("scene1", "scene2"), (320, 208), 30),
    "pets.mp4": _Recipe(("pets",), (384, 288), 10),
    "weizmann.mp4": _Recipe(("weizmann",), (180, 144), 25),
    "bars.mp4": _Recipe(("scene1", "pets", "weizmann", "scene2"), (480, 270), 25, bars=True),
    "stretched.mp4": _Recipe(("scene2", "weizmann", "pets", "scene1"), (320, 240), 15),
}
_SPANS_EACH = 6


def make(data: Path, folder: Path, seed: int = 0, cropped: bool = False, retimed: bool = False) -> list[Copy]:
    """Write folder/reference and folder/queries, and return the copies in the queries."""
    held, others = _cameras(data)
    for clip in (clip for clips in held.values() for clip in clips):
        _write(folder / "reference" / clip.name, clip.frames, clip.fps, crf=14)
    rng, edits, copies = np.random.default_rng(seed), np.random.default_rng([seed, 1]), []
    for name, recipe in _RECIPES.items():
        frames: list[np.ndarray] = []
        for number in range(2 * _SPANS_EACH + 1):
            clips = (held if number % 2 else others)[recipe.cameras[number // 2 % len(recipe.cameras)]]
            clip = clips[rng.choice([i for i, clip in enumerate(clips) if len(clip.frames) > 2.1 * clip.fps])]
            length = int(rng.integers(2 * clip.fps, min(5 * clip.fps, len(clip.frames))))
            first = int(rng.integers(len(clip.frames) - length + 1))
            speed = float(2 ** edits.uniform(-1, 1)) if retimed else 1.0
            count = int(length * recipe.fps / clip.fps / speed)
            shown = first + (np.arange(count) * speed * clip.fps / recipe.fps).astype(int)
            start, box = len(frames) / recipe.fps, _crop(clip, edits) if cropped else np.s_[:, :]
            frames += _edited((clip.frames[frame][box] for frame in shown), recipe)
            if number % 2:
                copies.append(Copy(name, start, len(frames) / recipe.fps, clip.name, first / clip.fps, speed))
        _write(folder / "queries" / name, frames, recipe.fps, crf=30)
    return copies


def repeat_a_third(folder: Path) -> None:
    """Add a third of folder/reference to it again, at CRF 28 and with "twin-" before the name."""
    for path in sorted((folder / "reference").iterdir())[::3]:
        clip = _read(path, path.stem)
        _write(path.with_name(f"twin-{path.name}"), clip.frames, clip.fps, crf=28)


def make_twins(data: Path, folder: Path, seed: int = 0) -> set[frozenset[str]]:
    """Write altered twins of 20 Weizmann clips to a folder, and return the names of each pair.

    All are encoded at CRF 30. In turn they are also halved in size, brightened and given a logo, cropped, put between
    bars, brought to 15 frames a second, trimmed by a fifth, mirrored, sped up by a quarter, and changed in gamma.
    """
    rng, pairs = np.random.default_rng(seed), set()
    for number, index in enumerate(rng.choice(len(paths := weizmann.clips(data)), 20, replace=False)):
        clip = _read(paths[index], paths[index].stem)
        frames, fps = np.stack(clip.frames), clip.fps
        match number % 10:
            case 1:
                frames = np.stack([Image.fromarray(frame).resize((90, 72)) for frame in frames])
            case 2:
                frames = np.stack(list(_edited(frames, _RECIPES["weizmann.mp4"])))
            case 3:
                frames = frames[:, *_crop(clip, rng)]
            case 4:
                frames = np.pad(frames, [(0, 0), (0, 0), (38, 38), (0, 0)])
            case 5:
                frames, fps = frames[np.arange(0, len(frames) - 1, fps / 15).round().astype(int)], 15
            case 6:
                frames = frames[len(frames) // 5 :]
            case 7:
                frames = frames[:, :, ::-1]
            case 8:
                frames = frames[np.arange(0, len(frames), 1.25).astype(int)]
            case 9:
                frames = (255 * (frames / 255) ** 0.7).astype(np.uint8)
        _write(folder / f"twin-{clip.name}", list(np.ascontiguousarray(frames)), fps, crf=30)
        pairs.add(frozenset((paths[index].name, f"twin-{clip.name}")))
    return pairs


def _crop(clip: Clip, rng: np.random.Generator) -> tuple[slice, ...]:
    """Rows and columns to keep, an even number of each. Half of the crops keep the aspect."""
    size = np.array(clip.frames[0].shape[:2])
    kept = 2 * np.ceil(size * rng.uniform(0.7, 0.95, rng.integers(1, 3)) / 2).astype(int)
    return tuple(
        slice(first, first + length) for first, length in zip(rng.integers(size - kept + 1), kept, strict=True)
    )


def _read(path: Path, name: str) -> Clip:
    with av.open(path) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return Clip(f"{name}.mp4", round(container.streams.video[0].average_rate), frames)


def _cameras(data: Path) -> tuple[dict[str, list[Clip]], dict[str, list[Clip]]]:
    """Each camera's footage in the reference, and its other takes."""
    held, others = (
        {
            scene: [_read(path, f"{scene}-{path.stem}") for path in sorted((data / "umn" / scene / part).glob("*.mp4"))]
            for scene in ("scene1", "scene2")
        }
        for part in ("reference", "query")
    )
    pets = _read(data / "pets09/vtest.avi", "pets")
    held["pets"], others["pets"] = [pets._replace(frames=pets.frames[:400])], [pets._replace(frames=pets.frames[400:])]
    actions = [_read(path, path.stem) for path in weizmann.clips(data)]
    held["weizmann"], others["weizmann"] = actions[:50], actions[50:]
    return held, others


def _edited(frames: Iterable[np.ndarray], recipe: _Recipe) -> Iterator[np.ndarray]:
    width, height = recipe.size
    for frame in frames:
        picture = Image.fromarray(frame)
        picture = ImageOps.pad(picture, recipe.size) if recipe.bars else picture.resize(recipe.size)
        picture = picture.point(lambda value: min(255, round(1.1 * value + 15)))
        draw = ImageDraw.Draw(picture)
        draw.rectangle((0.72 * width, 0.05 * height, 0.96 * width, 0.2 * height), fill=(200, 30, 30))
        draw.text((0.75 * width, 0.06 * height), "LOGO", font_size=height / 11)
        yield np.asarray(picture)


def _write(path: Path, frames: Sequence[np.ndarray], fps: int, crf: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", fps, {"crf": str(crf), "preset": "veryfast"})
        stream.height, stream.width = frames[0].shape[:2]
        stream.codec_context.thread_count = 1  # or the pixels would depend on the number of cores
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))
