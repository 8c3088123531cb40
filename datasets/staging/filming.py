"""From a source's frames to a clip: the view, a variant of the camera, a treatment, and the label that results."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image

from datasets.scenes import CAMERA, INCIDENT, Label
from datasets.staging import clips
from datasets.staging.cameras import Camera
from datasets.staging.incidents import Box
from datasets.staging.treatments import ONSET, TRAVEL, Motion, Treatment, steady

_MARGIN = 8
"""A view leaves this much out on every side, so that shake brings in real footage and no border."""


class Variant(NamedTuple):
    """How a camera differs from its source, in reference and queries alike."""

    fps: int | None = None
    width: int | None = None
    reference_seconds: int | None = None
    motion: Motion = steady


class Shot:
    """One clip's way of looking at a source's frames."""

    def __init__(
        self, frames: Sequence[Image.Image], camera: Camera, variant: Variant, treatment: Treatment, rng: Generator
    ) -> None:
        self._frames, self._treatment, self._rng = frames, treatment, rng
        self._fps = variant.fps or camera.fps
        self._shown = np.arange(len(frames) * self._fps // camera.fps) * camera.fps // self._fps
        times = np.arange(len(frames)) / camera.fps
        self._poses = (variant.motion(times, rng) + treatment.motion(times, rng)) * (camera.turns, 1, 1)
        self._poses += (_MARGIN + TRAVEL * (camera.turns < 0), _MARGIN, 0)
        self._view = width, height = frames[0].width - TRAVEL - 2 * _MARGIN, frames[0].height - 2 * _MARGIN
        self._size = (variant.width, 2 * round(height * variant.width / width / 2)) if variant.width else self._view

    def write(self, path: Path) -> None:
        clips.write(path, self._pictures(), self._fps, self._treatment.crf)

    def fault_label(self) -> Label:
        return Label(CAMERA, round(ONSET * self._fps), len(self._shown) - 1, 0, 0, *self._size)

    def incident_label(self, boxes: Mapping[int, Box]) -> Label:
        """The frames in which any of the source's boxes is in view, and the box around them there."""
        seen = {}
        for number, source in enumerate(self._shown):
            if source in boxes:
                corners = np.clip(np.reshape(boxes[source], (2, 2)) - self._poses[source, :2], 0, self._view)
                if (corners[1] > corners[0]).all():
                    seen[number] = corners * self._size / self._view
        corners = np.concatenate(list(seen.values()))
        box = np.concatenate([np.floor(corners.min(axis=0)), np.ceil(corners.max(axis=0))])
        return Label(INCIDENT, min(seen), max(seen), *box.astype(int).tolist())

    def _pictures(self) -> Iterator[Image.Image]:
        for number, source in enumerate(self._shown):
            time = number / self._fps
            if not (self._treatment.freezes and time > ONSET):
                picture = self._treatment.look(self._viewed(source), time, self._rng)
                picture = picture.resize(self._size, Image.Resampling.LANCZOS)
            yield picture

    def _viewed(self, source: int) -> Image.Image:
        (x, y, roll), (width, height) = self._poses[source], self._view
        if roll == 0 and x % 1 == 0 and y % 1 == 0:
            return self._frames[source].crop((x, y, x + width, y + height))
        turn = np.array([[np.cos(roll), -np.sin(roll)], [np.sin(roll), np.cos(roll)]])
        centre = np.array(self._view) / 2
        matrix = np.column_stack([turn, centre + np.array([x, y]) - turn @ centre]).ravel().tolist()
        return self._frames[source].transform(self._view, Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC)
