"""ONNX Runtime reads its input from one tensord tensor and writes its output into another, with no copy.

    python onnx_io_binding.py

The parent fills a batch. A second process runs the model on that memory, and the parent gets the result's.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from onnx import TensorProto, helper, numpy_helper

import tensord

FEATURES, CLASSES = 1024, 10
WEIGHTS = np.random.default_rng(0).standard_normal((FEATURES, CLASSES), np.float32)


def make_model() -> bytes:
    """scores = relu(batch @ WEIGHTS). Any .onnx file would do."""
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["batch", "weights"], ["sums"]), helper.make_node("Relu", ["sums"], ["scores"])],
        "classifier",
        [helper.make_tensor_value_info("batch", TensorProto.FLOAT, ["rows", FEATURES])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["rows", CLASSES])],
        [numpy_helper.from_array(WEIGHTS, "weights")],
    )
    model: bytes = helper.make_model(
        graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]
    ).SerializeToString()
    return model


def infer(batch: tensord.Tensor) -> tensord.Tensor:
    session = onnxruntime.InferenceSession(make_model(), providers=["CPUExecutionProvider"])
    scores = tensord.connect().empty((batch.shape[0], CLASSES), "float32")

    # With arrays, unlike bare pointers, ONNX Runtime checks the dtype and the layout.
    binding = session.io_binding()
    binding.bind_cpu_input("batch", batch.numpy())
    binding.bind_ortvalue_output("scores", onnxruntime.OrtValue.ortvalue_from_numpy(scores.numpy()))
    session.run_with_iobinding(binding)
    return scores


def main() -> None:
    batch = tensord.connect().empty((256, FEATURES), "float32")
    np.random.default_rng(1).random(dtype=np.float32, out=batch.numpy())

    # multiprocessing passes tensord tensors by ticket, so both processes map the same pages.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        scores = executor.submit(infer, batch).result()

    np.testing.assert_allclose(scores.numpy(), np.maximum(batch.numpy() @ WEIGHTS, 0), atol=1e-3)
    print(f"scores of shape {scores.shape} in {scores.memory} match NumPy's")


if __name__ == "__main__":
    main()
