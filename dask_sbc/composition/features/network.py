"""Cells from a pretrained network: an ONNX graph that maps a picture to a grid of features."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from dask_sbc.composition.features.descriptor import Round, cell_grid
from dask_sbc.composition.features.image import ImageDescriptor
from dask_sbc.errors import SbcError, blaming

INSTALL = "install it with `pip install '.[pretrained]'` in a clone of dask_sbc"


class NetworkDescriptor(ImageDescriptor):
    """Takes a `Network`'s features in place of frames. They see far around their cell, so a key is one cell alone."""

    dimensions = 128
    whitening = 0.25
    taps = np.zeros((1, 3), np.int32)
    rounds: tuple[Round, ...] = (
        Round((1, 4, 4), 1.0, 4, 2),
        Round((1, 2, 2), 1.0, 4, 2),
        Round((1, 1, 1), 0.5, 8, 4),
        Round((1, 1, 1), 0.1, 48, 16),
        Round((1, 1, 1), 0.02, 256, 32),
    )
    work = 200  # nearly all of it the network's

    def __init__(self, stride: int) -> None:
        self.stride = stride

    def describe(self, frames: Iterable[np.ndarray], lead: int, steps: int) -> Iterator[np.ndarray]:
        return iter(frames)


class Network:
    """Runs a graph on one thread, one picture at a time, so that no picture's features depend on another's.

    The graph takes float32 RGB (1, 3, y, x) from 0 to 1, and gives (1, features, rows, columns). `name` is for errors.
    """

    def __init__(self, graph: bytes, name: str) -> None:
        self.graph, self.name = graph, name

    def __reduce__(self) -> tuple[type, tuple[bytes, str]]:
        return Network, (self.graph, self.name)

    @cached_property
    def _session(self) -> Any:
        try:
            import onnxruntime
        except ImportError:
            raise SbcError(f"{self.name}: needs the extra `pretrained`; {INSTALL}") from None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4  # its errors are raised too
        with blaming(self.name, "be loaded as an ONNX graph", Exception):
            session = onnxruntime.InferenceSession(self.graph, options, ["CPUExecutionProvider"])
        inputs, outputs = session.get_inputs(), session.get_outputs()
        if len(inputs) != 1 or inputs[0].type != "tensor(float)" or len(inputs[0].shape) != 4:
            raise SbcError(f"{self.name}: must take one float32 picture (1, 3, y, x), and takes {_listed(inputs)}")
        if len(outputs) != 1:
            raise SbcError(
                f"{self.name}: must give one grid (1, features, rows, columns), and gives {_listed(outputs)}"
            )
        return session

    def fixed_sides(self) -> list[int | None]:
        """The height and the width that the graph insists on, each None if it is free."""
        return [side if isinstance(side, int) else None for side in self._session.get_inputs()[0].shape[2:]]

    def run(self, frame: np.ndarray) -> np.ndarray:
        """The features (rows, columns, n) of an RGB frame (y, x, 3)."""
        session, picture = self._session, frame.transpose(2, 0, 1)[None] * np.float32(1 / np.iinfo(frame.dtype).max)
        with blaming(self.name, f"describe a picture of {frame.shape[1]}x{frame.shape[0]}", Exception):
            (grid,) = session.run(None, {session.get_inputs()[0].name: picture})
        shape = np.shape(grid)
        if len(shape) != 4 or shape[0] != 1 or min(shape[1:]) < 1 or shape[2] * shape[3] < 4:
            raise SbcError(f"{self.name}: must give one grid (1, features, rows, columns), and gives the shape {shape}")
        if not np.isfinite(features := grid[0].transpose(1, 2, 0).astype(np.float32)).all():
            raise SbcError(f"{self.name}: gives NaN or infinite features")
        return np.asarray(features)

    def describe(self, frame: np.ndarray, stride: int) -> np.ndarray:
        """The features of a frame's cells. A grid that is a row or a column off is stretched over them."""
        features = self.run(frame)
        for axis, cells in enumerate(cell_grid(frame.shape[:2], stride)):
            if (count := features.shape[axis]) != cells:
                features = features.take(((np.arange(cells) + 0.5) * count / cells).astype(np.intp), axis)
        return np.pad(features, [(0, 0), (0, 0), (0, max(0, NetworkDescriptor.dimensions - features.shape[2]))])


def _listed(tensors: Iterable[Any]) -> str:
    return " and ".join(f"{tensor.type} {tuple(tensor.shape)}" for tensor in tensors)
