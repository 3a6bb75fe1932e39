"""Asks for a graph's shapes with nothing but stubs made from the .proto files.

python -m grpc_tools.protoc -I protos --python_out=. --grpc_python_out=. protos/opwire/v1/*.proto
python frontend.py 127.0.0.1:50051
"""

import operator
import sys

import grpc

from opwire.v1 import graph_pb2, shape_service_pb2, shape_service_pb2_grpc, spec_pb2, tensor_pb2

OPERATIONS = {
    spec_pb2.OPERATOR_ADD: operator.add,
    spec_pb2.OPERATOR_SUBTRACT: operator.sub,
    spec_pb2.OPERATOR_MULTIPLY: operator.mul,
    spec_pb2.OPERATOR_FLOOR_DIVIDE: operator.floordiv,
    spec_pb2.OPERATOR_REMAINDER: operator.mod,
    spec_pb2.OPERATOR_MIN: min,
    spec_pb2.OPERATOR_MAX: max,
    spec_pb2.OPERATOR_BROADCAST: lambda a, b: b if a == 1 else a,
}


def size_of(dim: spec_pb2.Dim, sizes: dict[str, int]) -> int:
    """Runs a dim's postfix program. A compiler would emit an instruction for each step."""
    stack = [dim.size]
    for step in dim.expression.steps:
        if step.HasField("constant"):
            stack.append(step.constant)
        elif step.HasField("symbol"):
            stack.append(sizes[step.symbol])
        elif step.operator == spec_pb2.OPERATOR_NEGATE:
            stack[-1] = -stack[-1]
        else:
            stack[-2:] = [OPERATIONS[step.operator](*stack[-2:])]
    return stack[-1]


def floats(name: str, *dims: str) -> graph_pb2.NamedSpec:
    sizes = [{"expression": {"text": dim}} for dim in dims]
    spec = spec_pb2.Spec(dtype=tensor_pb2.DATA_TYPE_FLOAT32, dims=sizes)
    return graph_pb2.NamedSpec(name=name, spec=spec)


def main(address: str) -> None:
    graph = graph_pb2.Graph(
        inputs=[floats("cache", "past", "H"), floats("x", "seq", "H")],
        nodes=[
            {"op": "concat", "inputs": ["cache", "x"], "outputs": ["both"]},
            {"op": "swiglu", "inputs": ["both"], "outputs": ["y"], "name": "gate"},
        ],
        outputs=["y"],
    )
    with grpc.insecure_channel(address) as channel:
        service = shape_service_pb2_grpc.ShapeServiceStub(channel)
        request = shape_service_pb2.InferGraphRequest(graph=graph, assume=[{"text": "seq >= 1"}])
        found = service.InferGraph(request, timeout=10).inference
        [y] = found.outputs
        print("y:", [dim.expression.text for dim in y.dims])
        print(
            "at past 7, seq 1, H 64:", [size_of(d, {"past": 7, "seq": 1, "H": 64}) for d in y.dims]
        )
        for each in found.constraints:
            print(each.node, "needs", each.condition.text)

        question = shape_service_pb2.AskRequest(
            symbols=found.symbols,
            known=[*found.facts, *(each.condition for each in found.constraints)],
            questions=[{"text": "past + seq > 0"}],
        )
        [answer] = service.Ask(question, timeout=10).answers
        print("never empty:", shape_service_pb2.Verdict.Name(answer.verdict))


if __name__ == "__main__":
    main(sys.argv[1])
