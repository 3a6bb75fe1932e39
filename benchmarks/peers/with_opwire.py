"""opwire's own client, for the address that is given, or else for a private server."""

import sys

import numpy as np

import opwire as ow
from harness import is_incremented, take_turns

with ow.connect(*sys.argv[1:], device="cpu") as client:
    one = np.ones((), np.float32)
    take_turns("opwire", lambda x: client.execute("add", [x, one])[0], is_incremented)
