"""Runs a pretrained network with ONNX Runtime, from a file whose hash is pinned."""

import hashlib
import os
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from rangegate.common.memory import release_freed_memory
from rangegate.matcher.arrays import FloatArray, PixelArray

if TYPE_CHECKING:
    import onnx

CONTRIB_DOMAIN = "com.microsoft"  # the domain of the runtime's own operators


class OnnxModel(ABC):
    """One file of OpenCV's model zoo, with block-quantized weights and one image as input."""

    filename: ClassVar[str]
    size_bytes: ClassVar[int]
    sha256: ClassVar[str]  # thresholds and calibrations are valid for this file only
    max_thread_count: ClassVar[int]

    def __init__(self, content: bytes) -> None:
        if not self.is_expected_file(content):
            raise ValueError(f"the file is not {self.filename}: its SHA-256 differs")
        self._content = content
        self._creator_pid = os.getpid()
        self._session: Any = None

    def __getstate__(self) -> dict[str, object]:
        """Omit the runtime's session, which cannot be pickled."""
        return vars(self) | {"_session": None}

    @classmethod
    def is_expected_file(cls, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == cls.sha256

    def _run_network(self, image: PixelArray) -> list[FloatArray]:
        """Return the network's outputs for the rows x columns x 3 `image`."""
        self._session = self._session or self._create_session()
        input_tensor = np.ascontiguousarray(image.transpose(2, 0, 1)[None], np.float32)
        return list(self._session.run(None, {self._session.get_inputs()[0].name: input_tensor}))

    @abstractmethod
    def _rewrite_graph(self, graph: onnx.GraphProto, constants: dict[str, Any]) -> None:
        """Modify `graph` and its `constants` in place, after the weights are dequantized."""

    def _create_session(self) -> Any:
        # The official builds send telemetry unless this is set before the import.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        onnxruntime.set_default_logger_severity(3)  # errors only, as stderr is the daemon's log
        options = onnxruntime.SessionOptions()
        # Any other process is usually one of a pool that fills the cores.
        core_count = len(os.sched_getaffinity(0)) if os.getpid() == self._creator_pid else 1
        options.intra_op_num_threads = min(core_count, self.max_thread_count)
        # Otherwise its threads spin between frames.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        graph = self._build_graph()
        release_freed_memory()
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        release_freed_memory()
        return session

    def _build_graph(self) -> bytes:
        """Return an equivalent of the file's graph. The runtime does not accept the original."""
        import onnx
        from onnx import helper, numpy_helper

        model = onnx.load_from_string(self._content)
        graph = model.graph
        constants = {entry.name: numpy_helper.to_array(entry) for entry in graph.initializer}
        replace_nodes(graph, [node for node in graph.node if not _fold_constant(node, constants)])
        self._rewrite_graph(graph, constants)
        used_names = sorted(constants.keys() & {name for node in graph.node for name in node.input})
        initializers = [numpy_helper.from_array(constants[name], name) for name in used_names]
        # A file may list its weights as inputs too, which stops the runtime from folding them.
        graph = helper.make_graph(
            graph.node, graph.name, graph.input[:1], graph.output, initializers
        )
        opsets = [*model.opset_import, helper.make_opsetid(CONTRIB_DOMAIN, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        return bytes(model.SerializeToString())


def replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    graph.ClearField("node")
    graph.node.extend(nodes)


def _fold_constant(node: onnx.NodeProto, constants: dict[str, Any]) -> bool:
    """Evaluate `node` into `constants` if it only unpacks weights, and return whether it does."""
    [output], inputs = node.output, [constants.get(name) for name in node.input]
    match node.op_type, inputs:
        case "DequantizeLinear", [np.ndarray() as quantized, np.ndarray() as scale, zero_point]:
            attributes = {entry.name: entry.i for entry in node.attribute}
            scale, zero_point = np.repeat(
                [scale, zero_point], attributes["block_size"], attributes["axis"] + 1
            )
            constants[output] = (quantized - zero_point) * scale
        case "Reshape", [np.ndarray() as weights, np.ndarray() as shape]:
            constants[output] = weights.reshape(shape)
    return output in constants
