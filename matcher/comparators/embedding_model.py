"""The SFace embedding model."""

from typing import TYPE_CHECKING, Any

import numpy as np

from rangegate.matcher.arrays import FloatArray, PixelArray
from rangegate.matcher.onnx_model import CONTRIB_DOMAIN, OnnxModel, replace_nodes

if TYPE_CHECKING:
    import onnx

EMBEDDING_LENGTH = 128


class EmbeddingModel(OnnxModel):
    filename = "face_recognition_sface_2021dec_int8bq.onnx"
    size_bytes = 10_667_852
    sha256 = "fb143eea07838aa532d1c95df5f69899974ea0140e1fba05e94204be13ed74ee"
    max_thread_count = 4

    def __call__(self, face_crop: PixelArray) -> FloatArray:
        """Return the unnormalized embedding of the aligned RGB `face_crop`."""
        [[embedding]] = self._run_network(face_crop)
        return np.asarray(embedding)

    def _rewrite_graph(self, graph: onnx.GraphProto, constants: dict[str, Any]) -> None:
        """Replace the two slowest operators, which halves the network's time."""
        nodes = []
        for node in graph.node:
            if node.op_type == "PRelu":
                (x, slopes), [y] = node.input, node.output
                nodes += _build_prelu_nodes(x, y, constants[slopes], constants)
            elif node.op_type == "Gemm":
                nodes += _build_int8_matmul_nodes(node, constants)
            else:
                nodes.append(node)
        replace_nodes(graph, nodes)


def _build_prelu_nodes(
    x: str, y: str, slopes: FloatArray, constants: dict[str, Any]
) -> list[onnx.NodeProto]:
    """Build y = x + (1 - slopes) * relu(-x) from convolutions, to keep the fast memory layout."""
    from onnx.helper import make_node

    def make_scale_node(source: str, factors: FloatArray, name: str) -> onnx.NodeProto:
        constants[f"{name}.factors"] = factors.reshape(-1, 1, 1, 1)
        inputs = [source, f"{name}.factors"]
        return make_node("Conv", inputs, [name], group=len(factors), kernel_shape=[1, 1])

    return [
        make_scale_node(x, -np.ones_like(slopes), f"{y}.negated"),
        make_node("Relu", [f"{y}.negated"], [f"{y}.below"]),
        make_scale_node(f"{y}.below", 1 - slopes, f"{y}.correction"),
        make_node("Add", [f"{y}.correction", x], [y]),
    ]


def _build_int8_matmul_nodes(
    gemm: onnx.NodeProto, constants: dict[str, Any]
) -> list[onnx.NodeProto]:
    """Build `gemm` on its stored 8-bit weights. Reading them as floats would take 1 ms."""
    from onnx.helper import make_node

    (x, weights, bias), [y] = gemm.input, gemm.output
    name = weights.removesuffix("_dequantized")
    output_length, input_length = constants[weights].shape
    _, block_count = constants[f"{name}_scales"].shape
    for suffix, shape in (
        ("quantized", (output_length, block_count, -1)),
        ("zero_point", (output_length, block_count)),
    ):
        signed = constants[f"{name}_{suffix}"].astype(np.int16)
        constants[f"{name}.{suffix}"] = (signed + 128).astype(np.uint8).reshape(shape)
    inputs = [x, f"{name}.quantized", f"{name}_scales", f"{name}.zero_point"]
    attributes = {
        "K": input_length,
        "N": output_length,
        "bits": 8,
        "block_size": input_length // block_count,
    }
    product = make_node(
        "MatMulNBits",
        inputs,
        [f"{y}.product"],
        domain=CONTRIB_DOMAIN,
        accuracy_level=4,
        **attributes,
    )
    return [product, make_node("Add", [f"{y}.product", bias], [y])]
