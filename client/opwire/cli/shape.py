"""`opwire shape`."""

import argparse
import json
import re
from collections.abc import Sequence
from typing import Any

from opwire._client import Client
from opwire._private_server import PrivateServer
from opwire.cli import arguments
from opwire_ops.errors import InvalidArgument, quote
from opwire_ops.inference import Inference, Symbol
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim

DESCRIPTION = """\
Infer an op's symbolic output shapes.

Inputs come in the op's order (see `opwire ops OP`). Each is one of:
  'float32[N, 2 * H, 3]'    a dtype, and dims that are ints, names or expressions
  'int64[2]=[A, B + 1]'     a small integer tensor with known contents
  -                         an optional input that is left out

The shapes hold wherever the listed constraints do. Names range over 0, 1, 2, ..."""

EPILOG = """\
examples:
  opwire shape pad 'float32[N,3]' --attr paddings=1,2,0,0
  opwire shape swiglu 'bfloat16[B,T,H]'
  opwire shape one_hot 'int64[N]' 'int64[]=K+1'
  opwire shape unique 'int64[N]' --json"""

_SPEC = re.compile(r"\s*(\w+)\s*\[([^\[\]]*)\]\s*(?:=\s*\[?([^\[\]]*)\]?\s*)?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", metavar="OP", help="the op's name")
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="the op's inputs")
    arguments.add_attrs(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    arguments.add_server(parser, "a private server")


def _read_spec(word: str) -> Spec | None:
    if word.lower() in arguments.ABSENT:
        return None
    if not (match := _SPEC.fullmatch(word)):
        raise InvalidArgument(
            f"{quote(word)} is not a dtype and dims. Write 'float32[N,3]', with the quotes."
        )
    dtype, dims, values = match.groups()
    known = None if values is None else arguments.split_list(values)
    return Spec(arguments.split_list(dims), dtype, known)


def _bounds(symbol: Symbol) -> str:
    if symbol.upper is None:
        return f"{symbol} >= {symbol.lower}"
    return f"{symbol.lower} <= {symbol} <= {symbol.upper}"


def _as_text(inference: Inference, names: Sequence[str]) -> str:
    lines = [f"{name}: {spec}" for name, spec in zip(names, inference.outputs)] or ["no outputs"]
    lines += [f"requires {each}  # {each.reason}" for each in inference.constraints]
    lines += [f"where {_bounds(s)}  # {s.origin}" for s in inference.symbols if s.data_dependent]
    return "\n".join([*lines, *inference.diagnostics])


def _as_json(inference: Inference, names: Sequence[str]) -> str:
    def plain(dim: Dim | None) -> Any:
        return dim if isinstance(dim, int | None) else str(dim)

    outputs = [
        {"name": name, "dtype": spec.dtype, "dims": spec.dims and [*map(plain, spec.dims)]}
        for name, spec in zip(names, inference.outputs)
    ]
    constraints = [
        {"condition": str(each), "node": each.node, "reason": each.reason}
        for each in inference.constraints
    ]
    symbols = [
        {"name": s.name, "lower": plain(s.lower), "upper": plain(s.upper)}
        | {"origin": s.origin, "node": s.node}
        for s in inference.symbols
    ]
    found = {"outputs": outputs, "constraints": constraints, "symbols": symbols}
    return json.dumps({**found, "diagnostics": inference.diagnostics}, indent=2)


def main(options: argparse.Namespace) -> None:
    signature = arguments.find_signature(options.op, options.server)
    attrs = arguments.read_attrs(signature, options.attr)
    inputs = [*map(_read_spec, options.inputs)]
    with Client(options.server or PrivateServer(["--services=shape"]), None, None) as client:
        inference = client.infer(options.op, inputs, attrs)
    names = signature.output_names(len(inference.outputs))
    print((_as_json if options.json else _as_text)(inference, names))
