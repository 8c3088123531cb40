"""Archives with known duplicates: altered twins of Weizmann's clips, and of the inspection sets' pictures.

Every twin is compressed hard, at CRF 30 or JPEG quality 60. In turn they are also halved in size, brightened and given
a logo, cropped to 70 to 95% of each side, put between bars, mirrored, or changed in gamma. Clips are also brought to
15 frames a second, trimmed by a fifth, or sped up by a quarter.

Protocol: run `duplicates` on the originals and the twins together. Any two items of one group that are not an original
and its twin are false. The originals are hard to tell apart: takes from one camera, and parts from one line.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from datasets import weizmann
from datasets.editing import branded, crop, read, write

_PICTURE_EDITS = "compressed", "halved", "branded", "cropped", "barred", "mirrored", "gamma"
_CLIP_EDITS = *_PICTURE_EDITS, "slower rate", "trimmed", "faster"


def of_clips(data: Path, folder: Path, seed: int = 0) -> dict[Path, Path]:
    """Write twins of 20 Weizmann clips to a folder, and return the original of each."""
    rng, originals = np.random.default_rng(seed), {}
    for number, index in enumerate(rng.choice(len(paths := weizmann.clips(data)), 20, replace=False)):
        clip, edit = read(paths[index], paths[index].stem), _CLIP_EDITS[number % len(_CLIP_EDITS)]
        frames, fps = _edited(np.stack(clip.frames), edit, rng), 15 if edit == "slower rate" else clip.fps
        step = 1.25 if edit == "faster" else clip.fps / fps
        shown = np.arange(len(frames) // 5 * (edit == "trimmed"), len(frames), step).astype(int)
        write(twin := folder / f"{edit}-{clip.name}", list(frames[shown]), fps, crf=30)
        originals[twin] = paths[index]
    return originals


def of_pictures(paths: Sequence[Path], folder: Path, seed: int = 0) -> dict[Path, Path]:
    """Write twins of 21 of these pictures to a folder, and return the original of each."""
    rng, originals = np.random.default_rng(seed), {}
    folder.mkdir(parents=True, exist_ok=True)
    for number, index in enumerate(rng.choice(len(paths), 21, replace=False)):
        edit, picture = _PICTURE_EDITS[number % len(_PICTURE_EDITS)], Image.open(paths[index]).convert("RGB")
        twin = folder / f"{edit}-{number}.jpg"
        Image.fromarray(_edited(np.asarray(picture)[None], edit, rng)[0]).save(twin, quality=60)
        originals[twin] = paths[index]
    return originals


def _edited(frames: np.ndarray, edit: str, rng: np.random.Generator) -> np.ndarray:
    height, width = frames.shape[1:3]
    match edit:
        case "halved":
            frames = np.stack([Image.fromarray(frame).resize((width // 2, height // 2)) for frame in frames])
        case "branded":
            frames = np.stack([branded(frame, (width, height)) for frame in frames])
        case "cropped":
            frames = frames[:, *crop(frames[0], rng)]
        case "barred":
            frames = np.pad(frames, [(0, 0), (0, 0), (width // 5,) * 2, (0, 0)])
        case "mirrored":
            frames = frames[:, :, ::-1]
        case "gamma":
            frames = (255 * (frames / 255) ** 0.7).astype(np.uint8)
    return np.ascontiguousarray(frames)
