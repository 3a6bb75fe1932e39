"""torch.distributed.rpc over TCP."""

import os
import subprocess
import sys

os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", THP_MEM_ALLOC_ENABLE="1")

import torch
from torch.distributed import rpc

from harness import is_incremented, require_isolation, take_turns


def join(rank: int) -> None:
    # The other TCP channel, mpt_uv, is no quicker for large tensors and slower for small ones.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method="tcp://127.0.0.1:29500", _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options)


require_isolation()
if sys.argv[1:]:
    join(1)
    rpc.shutdown()
else:
    with subprocess.Popen([sys.executable, __file__, "serve"]):
        join(0)
        take_turns(
            f"torch {torch.__version__.partition('+')[0]} RPC",
            lambda x: rpc.rpc_sync("rank1", torch.add, (torch.from_numpy(x), 1)).numpy(),
            is_incremented,
        )
        rpc.shutdown()
