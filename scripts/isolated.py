"""Runs a command with no network but loopback: `isolated.py COMMAND [ARGUMENT ...]`.

Ray, Triton and torch RPC contact outside addresses unasked. The command also gets a process
namespace, so nothing that it starts outlives it. It needs Linux, and root or user namespaces.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

_INSIDE = "--inside"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def main() -> int:
    if sys.argv[1] != _INSIDE:
        unshare = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
        unshare += ["--map-root-user"] * bool(os.geteuid())
        os.execvp("unshare", [*unshare, sys.executable, __file__, _INSIDE, *sys.argv[1:]])
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    command = subprocess.Popen(sys.argv[2:])
    while True:  # As the first process here, it must collect the orphans too.
        pid, status = os.wait()
        if pid == command.pid:
            return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    sys.exit(main())
