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

from pathlib import Path
from typing import NamedTuple

import numpy as np

from datasets import weizmann
from datasets.editing import Clip, branded, crop, read, write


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
        write(folder / "reference" / clip.name, clip.frames, clip.fps, crf=14)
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
            start, box = len(frames) / recipe.fps, crop(clip.frames[0], edits) if cropped else np.s_[:, :]
            frames += (branded(clip.frames[frame][box], recipe.size, recipe.bars) for frame in shown)
            if number % 2:
                copies.append(Copy(name, start, len(frames) / recipe.fps, clip.name, first / clip.fps, speed))
        write(folder / "queries" / name, frames, recipe.fps, crf=30)
    return copies


def repeat_a_third(folder: Path) -> None:
    """Add a third of folder/reference to it again, at CRF 28 and with "twin-" before the name."""
    for path in sorted((folder / "reference").iterdir())[::3]:
        clip = read(path, path.stem)
        write(path.with_name(f"twin-{path.name}"), clip.frames, clip.fps, crf=28)


def _cameras(data: Path) -> tuple[dict[str, list[Clip]], dict[str, list[Clip]]]:
    """Each camera's footage in the reference, and its other takes."""
    held, others = (
        {
            scene: [read(path, f"{scene}-{path.stem}") for path in sorted((data / "umn" / scene / part).glob("*.mp4"))]
            for scene in ("scene1", "scene2")
        }
        for part in ("reference", "query")
    )
    pets = read(data / "pets09/vtest.avi", "pets")
    held["pets"], others["pets"] = [pets._replace(frames=pets.frames[:400])], [pets._replace(frames=pets.frames[400:])]
    actions = [read(path, path.stem) for path in weizmann.clips(data)]
    held["weizmann"], others["weizmann"] = actions[:50], actions[50:]
    return held, others
