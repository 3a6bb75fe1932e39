"""A grpcio unary echo of raw bytes, from a threaded server. It has no protobuf and no op."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


def serve() -> None:
    server = grpc.server(ThreadPoolExecutor(2), options=OPTIONS)
    echo = {"Echo": grpc.unary_unary_rpc_method_handler(lambda message, _: message)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bench", echo)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()


def call() -> None:
    from harness import take_turns

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, __file__, "serve"], **pipes) as server:
        channel = grpc.insecure_channel(f"127.0.0.1:{int(server.stdout.readline())}", OPTIONS)
        echo = channel.unary_unary("/bench/Echo")
        take_turns(
            f"grpcio {grpc.__version__} unary echo",
            lambda x: echo(x.tobytes()),
            lambda x, result: np.array_equal(np.frombuffer(result, np.float32), x),
        )


serve() if sys.argv[1:] else call()
