import numpy as np
import onnx.parser

import tensord

onnx.save(
    onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        classifier (float[rows, 10] batch) => (float[rows, 10] scores) { scores = Relu(batch) }
    """),
    "classifier.onnx",
)
tensord.connect().put("batch", np.random.default_rng(0).standard_normal((256, 10), np.float32))
