"""Further scenes, with nuisances, incidents and camera faults staged on normal footage from UMN, Ped2 and the real
cameras of `scenes`. The people who are pasted in are Weizmann's. The modules of those sets give the credits.

Layout and protocol: those of datasets/scenes.py, in one folder for each part. Tune on `development` only. The labels
are model-made: they follow from what was staged, and a model judged what is normal for each camera.

A camera's queries all start from one stretch that is not in its reference, so each can be compared with `untouched`,
and they are not independent. What is left, taken, lying or standing is so from the first frame.
"""

import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from datasets.scenes import QUIET, Label, write_labels
from datasets.staging import cameras, clips
from datasets.staging.cameras import Camera
from datasets.staging.filming import Shot, Variant
from datasets.staging.incidents import background
from datasets.staging.treatments import FAULTS, NUISANCES, pan, shake

PARTS = {
    "development": (cameras.lawn, cameras.road),
    "held_out": (cameras.hall, cameras.walkway, cameras.water, cameras.campus),
}
_VARIANTS = {
    "2fps": Variant(fps=2),
    "5fps": Variant(fps=5),
    "128px": Variant(width=128),
    "8s": Variant(reference_seconds=8),
    "shaking": Variant(motion=partial(shake, 2)),
    "panning": Variant(motion=pan),
}
_VARIANT_QUERIES = {
    "lawn": {"2fps": "untouched fast lying", "128px": "shake_1px astray left", "panning": "untouched lying frozen"},
    "road": {"5fps": "cloud astray frozen", "8s": "untouched standing", "shaking": "untouched left defocused"},
    "hall": {"5fps": "untouched fast lying", "shaking": "untouched standing moved"},
    "walkway": {"128px": "untouched vehicle lying", "panning": "untouched fast left"},
    "water": {"8s": "dimming vehicle left"},
    "campus": {"2fps": "untouched vehicle frozen"},
}
"""A query is named after a treatment, an incident, or both as INCIDENT-NUISANCE."""
_COMBINED = {
    "lawn": "fast-shake_3px lying-dimming",
    "road": "left-shake_3px astray-dimming",
    "hall": "standing-dimming",
    "walkway": "lying-shake_3px",
    "water": "",
    "campus": "fast-shake_1px",
}
_LEFT_OUT = {"hall": ("cloud", "white_balance"), "walkway": ("white_balance",), "water": ("flicker",)}
"""No cloud passes indoors, a grey camera has no white balance, and no lamp lights a lake."""
_ROOM = "hall"


def make(data: Path, folder: Path, part: str, seed: int = 0) -> None:
    """Write a part's scenes and their labels.csv into the folder."""
    labels: dict[str, Label] = {}
    for describe in PARTS[part]:
        labels.update(_scenes(data, folder, describe.__name__, describe(data), seed))
    write_labels(folder, labels)


def _scenes(data: Path, folder: Path, name: str, camera: Camera, seed: int) -> Iterator[tuple[str, Label]]:
    """Write a camera's scene and its variants, and give each query's path and label."""
    takes = [_furnished(stretch.read(data), camera) for stretch in camera.reference]
    bare = camera.query.read(data)
    normal = _furnished(bare, camera)
    nuisances = [nuisance for nuisance in NUISANCES if nuisance not in _LEFT_OUT.get(name, ())]
    incidents = [*camera.incidents, *(["taken"] if camera.fixture else []), *_COMBINED[name].split()]
    plans = {name: (Variant(), [*nuisances, *incidents, *FAULTS])}
    plans |= {f"{name}_{key}": (_VARIANTS[key], queries.split()) for key, queries in _VARIANT_QUERIES[name].items()}
    for scene, (variant, queries) in plans.items():
        seconds = variant.reference_seconds
        for number, take in enumerate([takes[0][-seconds * camera.fps :]] if seconds else takes, 1):
            clip = f"{scene}/reference/take{number}.mp4"
            Shot(take, camera, variant, NUISANCES["untouched"], _random(seed, clip)).write(folder / clip)
        for query in queries:
            clip, parts = f"{scene}/query/{query}.mp4", query.split("-")
            frames, boxes = normal, {}
            if parts[0] in camera.incidents:
                frames, boxes = camera.incidents[parts[0]].stage(normal, camera.fps, camera.setting)
            elif parts[0] == "taken" and camera.fixture:
                frames, boxes = bare, camera.fixture.stage(bare, camera.fps, camera.setting)[1]
            treatment = (NUISANCES | FAULTS)["untouched" if boxes and len(parts) == 1 else parts[-1]]
            shot = Shot(frames, camera, variant, treatment, _random(seed, clip))
            shot.write(folder / clip)
            yield clip, shot.incident_label(boxes) if boxes else shot.fault_label() if query in FAULTS else Label(QUIET)
    if name == _ROOM:
        yield _dark_room(folder, [frame for take in (*takes, normal) for frame in take])


def _furnished(frames: list[Image.Image], camera: Camera) -> list[Image.Image]:
    return camera.fixture.stage(frames, camera.fps, camera.setting)[0] if camera.fixture else frames


def _random(seed: int, clip: str) -> np.random.Generator:
    """Each clip draws its own numbers, so that adding one changes no other."""
    return np.random.default_rng([seed, zlib.crc32(clip.encode())])


def _dark_room(folder: Path, frames: Sequence[Image.Image]) -> tuple[str, Label]:
    """One dark picture, repeated exactly."""
    picture, clip = background(frames).point(lambda level: level // 8), "dark_room/query/untouched.mp4"
    clips.write(folder / "dark_room/reference/take1.mp4", [picture] * 150, fps=10, crf=0)
    clips.write(folder / clip, [picture] * 100, fps=10, crf=0)
    return clip, Label(QUIET)
