"""The first blocks of DINOv2 (Oquab et al., 2023) as an ONNX graph that meets the contract of `network`."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
from PIL import Image

PATCH = 14
BLOCKS = (3, 6)
"""The blocks whose outputs are the features. Later ones know more of what a thing is, and less of how it looks."""
_HEAD = 64
_MEAN, _DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_LARGEST_WEIGHT = 63  # with a full byte, the sums of processors that lack VNNI would saturate
_CONTRIBUTED = "com.microsoft"


def dinov2_graph(
    weights: Mapping[str, np.ndarray], size: tuple[int, int], blocks: Sequence[int] = BLOCKS, quantised: bool = True
) -> bytes:
    """The graph for pictures of one `size` (y, x), in whole patches. `weights` are named as in `transformers`.

    Each of `blocks` gives features of unit length. With `quantised` weights it runs about twice as fast.
    """
    graph, grid = _Graph(weights, quantised), (size[0] // PATCH, size[1] // PATCH)
    tokens, outputs = graph.embed(grid), []
    for block in range(max(blocks)):
        tokens = graph.block(tokens, f"encoder.layer.{block}")
        if block + 1 in blocks:
            outputs.append(graph.add("LpNormalization", tokens, axis=-1))
    patches = graph.add("Slice", graph.add("Concat", *outputs, axis=2), *(np.array([n]) for n in (1, 2**31, 1)))
    features = graph.add("Reshape", graph.add("Transpose", patches, perm=[0, 2, 1]), np.array([1, -1, *grid]))
    return graph.serialised(size, features, (1, graph.width * len(blocks), *grid))


class _Graph:
    def __init__(self, weights: Mapping[str, np.ndarray], quantised: bool) -> None:
        self._weights, self._quantised = weights, quantised
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._names = (f"value{number}" for number in count())
        self.width = weights["embeddings.cls_token"].shape[-1]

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
        own, *learned = weights["embeddings.position_embeddings"][0]
        places = np.concatenate([own[None], _resampled(np.array(learned), grid)])
        return self.add("Add", self.add("Concat", weights["embeddings.cls_token"], patches, axis=1), places)

    def block(self, tokens: str, name: str) -> str:
        normed = self._norm(tokens, f"{name}.norm1")
        asked = [self._linear(normed, f"{name}.attention.attention.{part}") for part in ("query", "key", "value")]
        attended = self.add("MultiHeadAttention", *asked, num_heads=self.width // _HEAD, domain=_CONTRIBUTED)
        tokens = self.add(
            "Add", tokens, self._linear(attended, f"{name}.attention.output.dense", f"{name}.layer_scale1")
        )
        hidden = self.add(
            "Gelu", self._linear(self._norm(tokens, f"{name}.norm2"), f"{name}.mlp.fc1"), domain=_CONTRIBUTED
        )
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
        return self.add("DynamicQuantizeMatMul", tokens, whole, steps, "", bias, domain=_CONTRIBUTED)

    def serialised(self, size: tuple[int, int], output: str, shape: Sequence[int]) -> bytes:
        from onnx import TensorProto, helper

        image = helper.make_tensor_value_info("image", TensorProto.FLOAT, (1, 3, *size))
        features = helper.make_tensor_value_info(output, TensorProto.FLOAT, shape)
        graph = helper.make_graph(self._nodes, "dinov2", [image], [features], self._constants)
        operators = [helper.make_opsetid("", 17), helper.make_opsetid(_CONTRIBUTED, 1)]
        return bytes(helper.make_model(graph, opset_imports=operators, ir_version=8).SerializeToString())


def _resampled(places: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """The embeddings (side², width) of a square grid's places, for another grid."""
    side = round(len(places) ** 0.5)
    planes = (Image.fromarray(np.ascontiguousarray(plane.reshape(side, side), np.float32)) for plane in places.T)
    return np.stack([np.array(plane.resize(grid[::-1], Image.Resampling.BICUBIC)).ravel() for plane in planes], axis=1)
