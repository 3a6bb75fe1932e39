"""PyTriton over gRPC, with a Python model."""

from importlib.metadata import version

import numpy as np
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig
from tritonclient import grpc as triton_grpc

from harness import is_incremented, require_isolation, take_turns

require_isolation()
addresses = dict.fromkeys(("http_address", "grpc_address", "metrics_address"), "127.0.0.1")
unwanted = dict.fromkeys(("allow_metrics", "allow_sagemaker", "allow_vertex_ai"), False)
config = TritonConfig(http_port=18000, grpc_port=18001, **addresses, **unwanted)
with Triton(config=config) as server:
    server.bind(
        "increment",
        lambda requests: [{"y": request["x"] + 1} for request in requests],
        inputs=[Tensor((-1,), np.float32, "x")],
        outputs=[Tensor((-1,), np.float32, "y")],
        config=ModelConfig(batching=False),
    )
    server.run()
    client = triton_grpc.InferenceServerClient("127.0.0.1:18001")

    def increment(x: np.ndarray) -> np.ndarray:
        tensor = triton_grpc.InferInput("x", x.shape, "FP32")
        tensor.set_data_from_numpy(x)
        return client.infer("increment", [tensor]).as_numpy("y")

    take_turns(f"PyTriton {version('nvidia-pytriton')}", increment, is_incremented)
