"""The options of a fit, and the settings that they give for some sources."""

import hashlib
import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Integral
from statistics import median_high
from typing import NamedTuple

import msgspec
import numpy as np

from dask_sbc.composition.features.network import (
    EXTENT,
    FEWEST_DIMENSIONS,
    MOST_DIMENSIONS,
    PATCH,
    Network,
    dinov2_graph,
)
from dask_sbc.config import MAX_SIZE, check_settings, setting
from dask_sbc.detection.channels import channels_by_name
from dask_sbc.detection.schedule import TIME_LAPSE_FPS
from dask_sbc.engine.ignoring import read_mask
from dask_sbc.engine.sources import ProbedSource
from dask_sbc.errors import SbcError, blaming, needs_extra
from dask_sbc.media.source import Location, absolute_url, local_path
from dask_sbc.media.timeline import frame_rate
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import FULL_RANGE, PRETRAINED, SHORTEST_STEP, NetworkRecord, Settings, built_in_features
from dask_sbc.store.reference_arrays import ReferenceStore

BUILT_IN, DINOV2 = "builtin", "dinov2-small"
_WEIGHTS = "model.safetensors"
_SHORTER_PATCHES, _MOST_PATCHES, _MOST_ENLARGED = 21, 1600, 2
_STEP_SECONDS = 0.16
"""The target length of a camera's time step, which gives two for each snapshot. Longer ones confuse gaits."""
_FREE_SIDE = 224  # a multiple of 14, 16 and 32, which are the usual strides


class NetworkSource(NamedTuple):
    """A pretrained network that was asked for. A file's `name` ends in its digest, so one name is one network."""

    name: str
    file: Folder | None = None

    @classmethod
    def named(cls, choice: Location) -> "NetworkSource":
        if not isinstance(choice, str | os.PathLike):
            raise SbcError(f"--features must be a name or a path, not {type(choice).__name__}")
        if choice == BUILT_IN:
            return cls(BUILT_IN)
        if not all(map(find_spec, ("onnxruntime", "onnx", "huggingface_hub", "safetensors"))):
            raise SbcError(f"--features {choice} {needs_extra('pretrained')}")
        if choice == DINOV2:
            return cls(DINOV2)
        given = Folder.at(choice)
        file = given if given.url.lower().endswith(".onnx") else given / _WEIGHTS
        if not file.exists():
            raise SbcError(
                f"{file}: no such file; --features takes {BUILT_IN}, {DINOV2}, a folder with the {_WEIGHTS} of DINOv2, "
                "or a file that ends in .onnx"
            )
        content = _whole_graph(file) if file == given else file.read("")
        return cls(f"{posixpath.basename(given.url)} ({hashlib.sha256(content).hexdigest()[:8]})", file)

    def network_for(self, size: tuple[int, int]) -> tuple[NetworkRecord, Network]:
        """The network for pictures of about this working size (y, x)."""
        if self.file is not None and self.file.url.lower().endswith(".onnx"):
            network = Network(_whole_graph(self.file), self.file.url)
            free = (_FREE_SIDE * max(1, round(side / _FREE_SIDE)) for side in size)
            height, width = (fixed or side for fixed, side in zip(network.fixed_sides(), free, strict=True))
        else:
            height, width = _whole_patches(size)
            network = Network(self._dinov2((height, width)), self.name)
        rows, columns, features = network.run(np.full((height, width, 3), 128, np.uint8)).shape
        stride = max(1, round((height * width / rows / columns) ** 0.5))
        if max(abs(height / stride - rows), abs(width / stride - columns)) > 2 + max(rows, columns) / 8:
            found = f"{rows} rows and {columns} columns for {width}x{height}"
            raise network.wrong_output(f"{found}; are its features last?")
        key = hashlib.sha256(network.graph).hexdigest()[:24]
        dimensions = min(max(features, FEWEST_DIMENSIONS), MOST_DIMENSIONS)
        return NetworkRecord(self.name, key, (height, width), stride, EXTENT, dimensions), network

    def _dinov2(self, size: tuple[int, int]) -> bytes:
        from safetensors.numpy import load

        file = self.file or _downloaded()
        with blaming(file, "be read as the weights of DINOv2", Exception):
            return dinov2_graph(load(file.read("")), size)


def _whole_graph(file: Folder) -> bytes:
    """An ONNX graph with all of its weights, which PyTorch exports to a second file beside it."""
    import onnx

    with blaming(file, "be loaded as an ONNX graph", Exception):
        model = onnx.load_model_from_string(content := file.read(""))
        size = model.ByteSize()
        onnx.load_external_data_for_model(model, local_path(file.parent.url))
        return content if model.ByteSize() == size else bytes(model.SerializeToString())


def _whole_patches(size: tuple[int, int]) -> tuple[int, int]:
    scale = min(_SHORTER_PATCHES / min(size), (_MOST_PATCHES / size[0] / size[1]) ** 0.5, _MOST_ENLARGED / PATCH)
    return PATCH * max(2, round(size[0] * scale)), PATCH * max(2, round(size[1] * scale))


def _downloaded() -> Folder:
    from huggingface_hub import hf_hub_download

    try:
        return Folder.at(hf_hub_download(f"facebook/{DINOV2}", _WEIGHTS))
    except Exception as error:
        raise SbcError(
            f"{DINOV2}: cannot be downloaded from huggingface.co ({type(error).__name__}); without a network, give "
            f"--features a folder that holds its {_WEIGHTS}"
        ) from error


def check_size(size: int | None) -> int:
    return int(setting("size", size))


def check_rate(rate: float | None) -> None:
    setting("false-alarm-rate", rate)


@dataclass(frozen=True)
class FitOptions:
    """The settings that were asked for. None leaves one open. A reference that raises no `alarms` needs no channels.

    A `max_size` of 0 sets no bound, and keeps the shortest time steps.
    """

    size: int | None = None
    fps: float | None = None
    mirror: bool = False
    ignore: bytes | None = None
    alarms: bool = True
    features: NetworkSource | None = None
    turn: int | None = None
    max_size: int | None = None
    name_time: tuple[str, str | None] | None = None  # with its zone

    def __post_init__(self) -> None:
        check_settings()
        setting("size", self.size)
        setting("fps", self.fps)
        if self.turn is not None and not (isinstance(self.turn, Integral) and 0 <= self.turn <= 180):
            raise SbcError(f"--turn must be a whole number of degrees from 0 to 180, not {self.turn}")

    @classmethod
    def of(
        cls,
        size: int | None,
        fps: float | None,
        mirror: bool,
        ignore: Location | None,
        features: Location | None = None,
        turn: int | None = None,
        max_size: int | str | None = None,
    ) -> "FitOptions":
        mask = None if ignore is None else read_mask(absolute_url(ignore))
        network = None if features is None else NetworkSource.named(features)
        bound = None if max_size is None else 0 if max_size == "none" else MAX_SIZE.apply("--max-size", max_size)
        return cls(size, fps, mirror, mask, features=network, turn=turn, max_size=bound)

    def conflicts(self, settings: Settings, caps: tuple[int, float]) -> list[str]:
        """The options that a reference of these settings, fitted under these caps, does not meet."""
        unmet = {
            "--size": self.size not in (None, settings.side, caps[0]),
            "--fps": self.fps not in (None, settings.fps, caps[1]),
            "--mirror": self.mirror and not settings.mirror,
            "--ignore": self.ignore not in (None, settings.ignore),
            "--features": self.features is not None and self.features.name != _network_name(settings),
            "--turn": self.turn not in (None, settings.turn),
        }
        return [option for option, is_unmet in unmet.items() if is_unmet]

    def would_give(self, settings: Settings, caps: tuple[int, float]) -> bool:
        """Whether a reference of these settings and caps was fitted with exactly these options."""
        ours = self.caps, self.mirror, self.ignore, self.features.name if self.features else BUILT_IN, self.turn or 0
        return ours == (caps, settings.mirror, settings.ignore, _network_name(settings), settings.turn)

    @property
    def caps(self) -> tuple[int, float]:
        """The largest working side and frame rate."""
        return check_size(self.size), float(setting("fps", self.fps))

    def record(self) -> dict[str, object]:
        """For a run's record."""
        return {"size": self.caps[0], "fps": self.caps[1], "mirror": self.mirror, "ignore": self.ignore is not None}

    def settings_for(self, probed: Sequence[ProbedSource], store: ReferenceStore | None = None) -> Settings:
        """The scale and rate of the median item, within the caps. A network that was asked for is put in `store`."""
        clips = [one for one in probed if one.probe.frames > 1]
        stills = [one for one in probed if not one.probe.is_clip]
        if clips and stills:
            raise SbcError(
                f"{stills[0].source.name} is an image and {clips[0].source.name} a clip, and a reference holds one "
                "kind; choose with a glob such as '*.mp4', or read folders of images as clips with --frames"
            )
        network = self.features if self.features and self.features.name != BUILT_IN else None
        if not stills and (self.turn or network):
            option = "--turn" if self.turn else "--features"
            raise SbcError(f"{option} is for images, and {probed[0].source.name} is a clip")
        if stills and self.max_size:
            raise SbcError(f"--max-size is for video, and {stills[0].source.name} is an image")

        (max_side, max_fps), temporal = self.caps, not stills
        rates = [frame_rate(one.probe.times) for one in probed if one.probe.times is not None]
        fps, is_camera = min(max_fps, median_high(rates or [max_fps])), self.alarms and temporal
        if is_camera and fps <= TIME_LAPSE_FPS:
            fps *= SHORTEST_STEP  # so that each frame is a time step
        step_frames = round(_STEP_SECONDS * fps) if is_camera and self.max_size != 0 else SHORTEST_STEP
        channels = tuple(name for name in channels_by_name(temporal) if network or name != PRETRAINED)
        value_range = next(filter(None, (one.source.hints.value_range for one in probed)), None)
        settings = Settings(
            temporal=temporal,
            side=int(min(max_side, median_high(one.probe.side for one in probed))),
            fps=fps,
            mirror=bool(self.mirror),
            block=tuple(setting("block")),
            features=built_in_features(temporal),
            channels=channels if self.alarms else channels[:1],
            ignore=self.ignore,
            turn=int(self.turn or 0),
            step_frames=max(SHORTEST_STEP, step_frames),
            value_range=value_range or (FULL_RANGE if all(one.probe.lacks_range for one in probed) else None),
        )
        if network is None or store is None:
            return settings
        sizes = sorted((one.probe.size for one in probed), key=lambda size: size[0] / size[1])
        record, made = network.network_for(settings.working_size(sizes[len(sizes) // 2]))  # for the median aspect
        store.save_network(record, made)
        return msgspec.structs.replace(settings, network=record)


def _network_name(settings: Settings) -> str:
    return settings.network.name if settings.network else BUILT_IN
