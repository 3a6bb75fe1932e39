"""A node that calls one of the catalog's ops, for the Paddle ops that ONNX has nothing like."""

import json
from typing import Any

from opwire_ops import graph
from opwire_ops.declaration.op import find_op
from opwire_ops.spec import Spec
from opwire_shapes.contents.context import Context
from opwire_shapes.lowering.builder import Tensor
from opwire_shapes.readers.native import OpCall
from opwire_shapes.readers.onnx.decoding import malformed
from opwire_shapes.readers.onnx.registry import (
    CATALOG,
    Lowered,
    Node,
    Result,
    lowering,
    rule,
)


def _attrs(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (RecursionError, TypeError, ValueError):
        raise malformed("attrs is not a JSON object") from None


@rule("Call", domain=CATALOG)
def call(ctx: Context, *inputs: Spec | None, name: str, attrs: str, outputs: int) -> Result:
    node = graph.Node(name, (), {}, [""] * outputs)
    return [*OpCall(find_op(name), _attrs(attrs), node, has_contents=True).infer(ctx, inputs)]


@lowering("Call", domain=CATALOG)
def lower_call(node: Node, *inputs: Tensor | None, name: str, attrs: str) -> Lowered:
    return node.builder.call(find_op(name), inputs, _attrs(attrs))
