"""Mistakes, bad data and faults are exceptions, and the process goes on."""

import inspect
import os
import signal
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

import opwire as ow
import opwire.torch
from support.servers import serving, wait_until, worker

pytestmark = pytest.mark.torch
D = "opwire"


def python(program, *arguments):
    return subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x, i: F.embedding(i + 5, x),
        lambda x, i: F.embedding(i - 1, x),
        lambda x, i: x.gather(0, i[None] - 1),
        lambda x, i: x[i, i + 3],
        lambda x, i: x.index_add(0, i + 2, x),
        lambda x, i: F.cross_entropy(x, i - 1),
        lambda x, i: i // i,
        lambda x, i: torch.multinomial(-x, 1),
        lambda x, i: torch._assert_async(i[0] > 0),
    ],
)
def test_bad_data_raises_at_the_next_read_with_the_line(client, mistake):
    x, i = torch.ones(3, 3, device=D), torch.arange(3, device=D)
    result = mistake(x, i)
    with pytest.raises(ow.InvalidArgument, match=f"errors.py:{inspect.getsourcelines(mistake)[1]}"):
        x.sum().item()
    assert x.sum().item() == 9
    if result is not None:
        with pytest.raises(ow.InvalidArgument):
            result.cpu()


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda x: x + torch.ones(3), RuntimeError, "same device"),
        (lambda x: torch.ones(()).add_(x[0]), RuntimeError, "same device"),
        (lambda x: x + x[:2], RuntimeError, "broadcast"),
        (lambda x: x.long().mul_(0.5), RuntimeError, "can't be cast"),
        (lambda x: x[:1].expand(3).add_(1), RuntimeError, "single memory location"),
        (lambda x: x[:2][x > 0], IndexError, "shape of the mask"),
        (lambda x: x.as_strided([9], [1]), RuntimeError, "out of bounds"),
        (lambda x: torch.linalg.cholesky(-x.diag()), torch.linalg.LinAlgError, "positive"),
        (lambda x: torch.special.airy_ai(x), NotImplementedError, "aten.special_airy_ai"),
        (lambda x: torch.igamma(x, x), NotImplementedError, "aten.igamma"),
        (lambda x: x.to(torch.float8_e5m2), NotImplementedError, "float8_e5m2"),
        (lambda x: x.to("opwire:7"), RuntimeError, "no opwire:7"),
        (lambda x: x.byte().clamp(0, 256), RuntimeError, "without overflow"),
        (lambda x: x.int().clamp_max(2**31), RuntimeError, "without overflow"),
        (lambda x: x.int().masked_fill(x > 0, -1e12), RuntimeError, "without overflow"),
        (lambda x: x.short().fill_(1e6), RuntimeError, "without overflow"),
        (lambda x: x.untyped_storage().new(), NotImplementedError, "no new"),
        (lambda x: x.untyped_storage().byteswap(x.dtype), NotImplementedError, "no byteswap"),
        (lambda x: x.numpy(), TypeError, "cpu"),
    ],
)
def test_mistakes_raise_at_the_call(client, mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake(torch.ones(3, device=D))
    assert torch.ones(3, device=D).sum().item() == 3


BACKWARD = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
import os, threading, torch, opwire as ow, opwire.torch
ow.connect(device="cpu")
x = torch.ones(3, device="opwire", requires_grad=True)

def long_graph():
    y = x
    for _ in range(300):
        y = y.sin()
    return y

for _ in range(2):
    (y := long_graph()).register_hook(lambda grad: 1 / 0)
    try:
        y.sum().backward()
    except ZeroDivisionError:
        print("hook")

y, interrupts = long_graph().sum(), 0
forward = lambda: x.t()[1:].to("opwire").contiguous()[0] + torch.zeros_like(x)
for work in (lambda: y.backward(retain_graph=True), forward):
    for turn in range(100):
        try:
            threading.Timer(turn / 20_000, os.kill, (os.getpid(), signal.SIGINT)).start()
            for _ in range(3000):
                work()
        except KeyboardInterrupt:
            interrupts += 1
x.grad = None
(x * x).sum().backward()
print(interrupts, x.grad.tolist())
"""


def test_errors_in_hooks_and_interrupts_do_not_abort_backward():
    done = python(BACKWARD)
    assert (done.returncode, done.stdout) == (0, "hook\nhook\n200 [2.0, 2.0, 2.0]\n"), done.stderr


def test_a_lost_worker_or_server_is_an_exception():
    with (
        serving("--devices=cpu", "--services=op") as server,
        ow.connect(server.address, reconnect=0) as client,
    ):
        x = torch.ones(3, device=D, requires_grad=True)
        torch.opwire.synchronize()
        os.kill(pid := worker(client).pid, signal.SIGKILL)
        wait_until(lambda: worker(client).ready and worker(client).pid != pid)
        (x * x).sum().backward()
        with pytest.raises(ow.DataLoss):
            x.grad.tolist()
        y = torch.ones(3, device=D, requires_grad=True)
        assert y.tolist() == [1, 1, 1]
        server.process.kill()
        server.process.wait()
        y.register_hook(lambda grad: grad * grad.sum().item())
        with pytest.raises(ow.Unavailable):
            (y * y).sum().backward()


def test_opwire_alone_does_not_import_torch():
    program = "import sys, opwire; opwire.ones(1).tolist(); print('torch' in sys.modules)"
    assert python(program).stdout == "False\n"


@pytest.mark.parametrize(
    ("prelude", "message"),
    [
        ("import torch; torch.__version__ = '2.1.3'", "tested only with torch 2.13"),
        ("import sys; sys.modules['torch'] = None", "pip install 'opwire[torch]'"),
    ],
)
def test_the_wrong_torch_gets_a_clear_error(prelude, message):
    assert message in python(f"{prelude}; import opwire.torch").stderr
