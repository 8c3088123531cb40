"""Features from a pretrained network: running an ONNX graph, and building one from DINOv2's weights."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
from PIL import Image

from dask_sbc.composition.features.descriptor import SearchRound, cell_grid
from dask_sbc.composition.features.image import ImageDescriptor
from dask_sbc.errors import SbcError, blaming, needs_extra

FEWEST_DIMENSIONS, MOST_DIMENSIONS = 128, 384
"""Fewer features are padded. Only more are projected, since what a projection keeps of a defect depends on chance."""


class NetworkDescriptor(ImageDescriptor):
    """Takes a `Network`'s features in place of frames. Their receptive field is wide, so a key is one cell.

    With an `extent`, a picture scores by the mean of that share of its worst cells, so that a defect's size counts.
    """

    whitening = 0.25
    taps = np.zeros((1, 3), np.int32)
    rounds: tuple[SearchRound, ...] = (
        SearchRound((1, 4, 4), 1.0, 4, 2),
        SearchRound((1, 2, 2), 1.0, 4, 2),
        SearchRound((1, 1, 1), 0.5, 8, 4),
        SearchRound((1, 1, 1), 0.1, 48, 16),
        SearchRound((1, 1, 1), 0.02, 256, 32),
    )
    work = 200  # nearly all of it the network's

    def __init__(self, stride: int, extent: float, dimensions: int) -> None:
        self.stride, self._extent, self.dimensions = stride, extent, dimensions

    def pool(self, surplus: np.ndarray) -> np.ndarray:
        if not self._extent:
            return super().pool(surplus)
        worst = np.sort(surplus, axis=None)[-max(1, round(self._extent * surplus.size)) :]
        return np.minimum(surplus, worst.mean())

    def describe(
        self, frames: Iterable[np.ndarray], lead: int, steps: int, area: tuple[slice, ...] = np.s_[:, :]
    ) -> Iterator[np.ndarray]:
        return (features[area] for features in frames)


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
            raise SbcError(f"{self.name}: {needs_extra('pretrained')}") from None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4  # its errors are raised too
        with blaming(self.name, "be loaded as an ONNX graph", Exception):
            session = onnxruntime.InferenceSession(self.graph, options, ["CPUExecutionProvider"])
        inputs, outputs = session.get_inputs(), session.get_outputs()
        if len(inputs) != 1 or inputs[0].type != "tensor(float)" or len(inputs[0].shape) != 4:
            raise SbcError(f"{self.name}: must take one float32 picture (1, 3, y, x), and takes {_signature(inputs)}")
        if len(outputs) != 1:
            raise self.wrong_output(_signature(outputs))
        return session

    def wrong_output(self, found: str) -> SbcError:
        return SbcError(f"{self.name}: must give one grid (1, features, rows, columns), and gives {found}")

    def fixed_sides(self) -> list[int | None]:
        """The input height and width that the graph requires, each None if it is free."""
        return [side if isinstance(side, int) else None for side in self._session.get_inputs()[0].shape[2:]]

    def run(self, frame: np.ndarray) -> np.ndarray:
        """The features (rows, columns, n) of an RGB frame (y, x, 3)."""
        session, picture = self._session, frame.transpose(2, 0, 1)[None] * np.float32(1 / np.iinfo(frame.dtype).max)
        with blaming(self.name, f"describe a picture of {frame.shape[1]}x{frame.shape[0]}", Exception):
            (grid,) = session.run(None, {session.get_inputs()[0].name: picture})
        shape = np.shape(grid)
        if len(shape) != 4 or shape[0] != 1 or min(shape[1:]) < 1 or shape[2] * shape[3] < 4:
            raise self.wrong_output(f"the shape {shape}")
        if not np.isfinite(features := grid[0].transpose(1, 2, 0).astype(np.float32)).all():
            raise SbcError(f"{self.name}: gives NaN or infinite features")
        return features

    def describe(self, frame: np.ndarray, stride: int) -> np.ndarray:
        """The features (y, x, n) of a frame's cells. The network's grid is resampled if its size differs."""
        features = self.run(frame)
        for axis, cells in enumerate(cell_grid(frame.shape[:2], stride)):
            if (count := features.shape[axis]) != cells:
                features = features.take(((np.arange(cells) + 0.5) * count / cells).astype(np.intp), axis)
        return np.pad(features, [(0, 0), (0, 0), (0, max(0, FEWEST_DIMENSIONS - features.shape[2]))])


def _signature(tensors: Iterable[Any]) -> str:
    return " and ".join(f"{tensor.type} {tuple(tensor.shape)}" for tensor in tensors)


PATCH = 14
BLOCKS, EXTENT = (9,), 0.01
"""The blocks whose outputs are the features. Earlier ones take the grain of a good part for a defect."""
_HEAD_WIDTH = 64
_MEAN, _DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_LARGEST_WEIGHT = 63  # with a full byte, the sums of processors that lack VNNI would saturate
_RUNTIME_DOMAIN = "com.microsoft"


def dinov2_graph(weights: Mapping[str, np.ndarray], size: tuple[int, int], quantised: bool = True) -> bytes:
    """The first blocks of DINOv2 (Oquab et al., 2023) as a graph for `Network`.

    It takes pictures of one `size` (y, x), in whole patches. `weights` are named as in `transformers`. Each of BLOCKS
    gives features of unit length. With `quantised` weights it runs about twice as fast. The weights may include
    register tokens (Darcet et al., 2024).
    """
    graph, grid = _Graph(weights, quantised), (size[0] // PATCH, size[1] // PATCH)
    tokens, outputs = graph.embed(grid), []
    for block in range(max(BLOCKS)):
        tokens = graph.block(tokens, f"encoder.layer.{block}")
        if block + 1 in BLOCKS:
            outputs.append(graph.add("LpNormalization", tokens, axis=-1))
    start_stop_axis = (np.array([n]) for n in (graph.extra_tokens.shape[1], 2**31, 1))
    patches = graph.add("Slice", graph.add("Concat", *outputs, axis=2), *start_stop_axis)
    features = graph.add("Reshape", graph.add("Transpose", patches, perm=[0, 2, 1]), np.array([1, -1, *grid]))
    return graph.serialised(size, features, (1, graph.width * len(BLOCKS), *grid))


class _Graph:
    """Builds an ONNX graph node by node."""

    def __init__(self, weights: Mapping[str, np.ndarray], quantised: bool) -> None:
        self._weights, self._quantised = weights, quantised
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._names = (f"value{number}" for number in count())
        # The class token and any registers come before the patches, and take part in attention.
        extra = [weights[key] for key in ("embeddings.cls_token", "embeddings.register_tokens") if key in weights]
        self.extra_tokens, self.width = np.concatenate(extra, axis=1), weights["embeddings.cls_token"].shape[-1]

    def add(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Add a node, and return the name of its output. Arrays among the inputs become constants."""
        from onnx import helper, numpy_helper

        names = []
        for value in inputs:
            if isinstance(value, np.ndarray):
                exact = value.astype(np.float32) if value.dtype.kind == "f" else value
                self._constants.append(numpy_helper.from_array(exact, next(self._names)))
            names.append(value if isinstance(value, str) else self._constants[-1].name)
        self._nodes.append(helper.make_node(operator, names, [output := next(self._names)], **attributes))
        return output

    def embed(self, grid: tuple[int, int]) -> str:
        weights, name = self._weights, "embeddings.patch_embeddings.projection"
        kernel = weights[f"{name}.weight"] / _DEVIATION[:, None, None]
        bias = weights[f"{name}.bias"] - (kernel * _MEAN[:, None, None]).sum(axis=(1, 2, 3))
        planes = self.add("Conv", "image", kernel, bias, strides=[PATCH, PATCH])
        patches = self.add("Transpose", self.add("Reshape", planes, np.array([1, self.width, -1])), perm=[0, 2, 1])
        class_position, *learned = weights["embeddings.position_embeddings"][0]
        no_positions = np.zeros_like(self.extra_tokens[0, 1:])  # for the registers
        positions = np.concatenate([class_position[None], no_positions, _resize_embeddings(np.array(learned), grid)])
        return self.add("Add", self.add("Concat", self.extra_tokens, patches, axis=1), positions)

    def block(self, tokens: str, name: str) -> str:
        normed = self._norm(tokens, f"{name}.norm1")
        projections = [self._linear(normed, f"{name}.attention.attention.{part}") for part in ("query", "key", "value")]
        heads = self.width // _HEAD_WIDTH
        attended = self.add("MultiHeadAttention", *projections, num_heads=heads, domain=_RUNTIME_DOMAIN)
        update = self._linear(attended, f"{name}.attention.output.dense", f"{name}.layer_scale1")
        tokens = self.add("Add", tokens, update)
        hidden = self._linear(self._norm(tokens, f"{name}.norm2"), f"{name}.mlp.fc1")
        hidden = self.add("Gelu", hidden, domain=_RUNTIME_DOMAIN)
        return self.add("Add", tokens, self._linear(hidden, f"{name}.mlp.fc2", f"{name}.layer_scale2"))

    def _norm(self, tokens: str, name: str) -> str:
        scale, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        return self.add("LayerNormalization", tokens, scale, bias, epsilon=1e-6)

    def _linear(self, tokens: str, name: str, scale: str | None = None) -> str:
        gain = 1.0 if scale is None else self._weights[f"{scale}.lambda1"]
        matrix, bias = self._weights[f"{name}.weight"].T * gain, self._weights[f"{name}.bias"] * gain
        if not self._quantised:
            return self.add("Add", self.add("MatMul", tokens, matrix), bias)
        steps = np.abs(matrix).max(axis=0) / _LARGEST_WEIGHT + 1e-20
        whole = np.rint(matrix / steps).astype(np.int8)
        return self.add("DynamicQuantizeMatMul", tokens, whole, steps, "", bias, domain=_RUNTIME_DOMAIN)

    def serialised(self, size: tuple[int, int], output: str, shape: Sequence[int]) -> bytes:
        from onnx import TensorProto, helper

        image = helper.make_tensor_value_info("image", TensorProto.FLOAT, (1, 3, *size))
        features = helper.make_tensor_value_info(output, TensorProto.FLOAT, shape)
        graph = helper.make_graph(self._nodes, "dinov2", [image], [features], self._constants)
        operators = [helper.make_opsetid("", 17), helper.make_opsetid(_RUNTIME_DOMAIN, 1)]
        return bytes(helper.make_model(graph, opset_imports=operators, ir_version=8).SerializeToString())


def _resize_embeddings(embeddings: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """Resize position embeddings (side², width) bicubically from their square grid to another."""
    side = round(len(embeddings) ** 0.5)
    planes = (Image.fromarray(np.ascontiguousarray(plane.reshape(side, side), np.float32)) for plane in embeddings.T)
    return np.stack([np.array(plane.resize(grid[::-1], Image.Resampling.BICUBIC)).ravel() for plane in planes], axis=1)
