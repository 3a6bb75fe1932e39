"""Times whole calls through a real server on loopback, beside a bare grpcio echo."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

import opwire as ow
from timing import median_seconds

UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


def serve_echo() -> None:
    server = grpc.server(ThreadPoolExecutor(2), options=UNLIMITED)
    echo = {"Echo": grpc.unary_unary_rpc_method_handler(lambda message, _: message)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bench", echo)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"127.0.0.1:{port}", flush=True)
    server.wait_for_termination(600)


@contextlib.contextmanager
def started(*arguments: str) -> Iterator[str]:
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child.stdout.readline().split()[-1]
        finally:
            child.terminate()


def main() -> None:
    with (
        started(__file__, "--echo") as echo_address,
        started("-m", "opwire", "serve", "--listen=127.0.0.1:0", "--devices=cpu") as address,
        grpc.insecure_channel(echo_address, UNLIMITED) as channel,
        ow.connect(address) as client,
    ):
        echo = channel.unary_unary("/bench/Echo")
        print("\n| `lerp(x, 1.0, 0.5)` | opwire, ms | echo of the bytes, ms | opwire / echo |")
        print("|---|--:|--:|--:|")
        for label, count, calls in (("16 floats", 16, 200), ("64 MiB each way", 16 << 20, 1)):
            x = np.random.default_rng(0).random(count, "float32")
            inputs, message = [x, np.float32(1), np.float32(0.5)], x.tobytes()
            rivals = {
                "opwire": lambda inputs=inputs: client.execute("lerp", inputs),
                "echo": lambda message=message: echo(message),
            }
            np.testing.assert_array_equal(rivals["opwire"]()[0], x + 0.5 * (1 - x))
            assert rivals["echo"]() == message
            ours, bare = (1e3 * each for each in median_seconds(rivals, 9, calls).values())
            print(f"| {label} | {ours:.2f} | {bare:.2f} | {ours / bare:.2f} |")


if __name__ == "__main__":
    serve_echo() if "--echo" in sys.argv else main()
