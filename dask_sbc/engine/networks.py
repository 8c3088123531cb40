"""From what `--features` names to a network for a reference's pictures."""

import hashlib
import os
import posixpath
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.features.dinov2 import PATCH, dinov2_graph
from dask_sbc.composition.features.network import INSTALL, Network
from dask_sbc.errors import SbcError, blaming
from dask_sbc.media.source import Location
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import NetworkRecord

BUILT_IN, DINOV2 = "builtin", "dinov2-small"
_WEIGHTS = "model.safetensors"
_SHORTER_PATCHES, _MOST_PATCHES, _MOST_ENLARGED = 24, 1600, 2
_FREE_SIDE = 224  # a multiple of 14, 16 and 32, which are the usual strides


class Features(NamedTuple):
    """A pretrained network that was asked for. A file's `name` ends in its digest, so one name is one network."""

    name: str
    file: Folder | None = None

    @classmethod
    def named(cls, choice: Location) -> "Features":
        if not isinstance(choice, str | os.PathLike):
            raise SbcError(f"--features must be a name or a path, not {type(choice).__name__}")
        if choice == BUILT_IN:
            return cls(BUILT_IN)
        if not all(map(find_spec, ("onnxruntime", "onnx", "huggingface_hub", "safetensors"))):
            raise SbcError(f"--features {choice} needs the extra `pretrained`; {INSTALL}")
        if choice == DINOV2:
            return cls(DINOV2)
        given = Folder.at(choice)
        file = given if given.url.lower().endswith(".onnx") else given / _WEIGHTS
        if not file.exists():
            raise SbcError(
                f"{file}: no such file; --features takes {BUILT_IN}, {DINOV2}, a folder with the {_WEIGHTS} of DINOv2, "
                "or a file that ends in .onnx"
            )
        return cls(f"{posixpath.basename(given.url)} ({hashlib.sha256(file.read('')).hexdigest()[:8]})", file)

    def network_for(self, size: tuple[int, int]) -> tuple[NetworkRecord, Network]:
        """The network for pictures of about this working size (y, x)."""
        if self.file is not None and self.file.url.lower().endswith(".onnx"):
            network = Network(self.file.read(""), self.file.url)
            free = (_FREE_SIDE * max(1, round(side / _FREE_SIDE)) for side in size)
            height, width = (fixed or side for fixed, side in zip(network.fixed_sides(), free, strict=True))
        else:
            height, width = _whole_patches(size)
            network = Network(self._dinov2((height, width)), self.name)
        rows, columns, _ = network.run(np.full((height, width, 3), 128, np.uint8)).shape
        stride = max(1, round((height * width / rows / columns) ** 0.5))
        if max(abs(height / stride - rows), abs(width / stride - columns)) > 2 + max(rows, columns) / 8:
            raise SbcError(
                f"{network.name}: must give one grid (1, features, rows, columns) over the picture, and gives "
                f"{rows} rows and {columns} columns for {width}x{height}; are its features last?"
            )
        return NetworkRecord(
            self.name, hashlib.sha256(network.graph).hexdigest()[:24], (height, width), stride
        ), network

    def _dinov2(self, size: tuple[int, int]) -> bytes:
        from safetensors.numpy import load

        file = self.file or _downloaded()
        with blaming(file, "be read as the weights of DINOv2", Exception):
            return dinov2_graph(load(file.read("")), size)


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
