"""What the shape service is asked and what it finds, to and from messages."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from opwire_ops.errors import InvalidArgument
from opwire_ops.inference import Answer, Constraint, Inference, Memory, Rule, Symbol
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim, Formula, postfix
from opwire_protos.specs import (
    decode_condition,
    decode_dim,
    encode_dim,
    encode_expression,
    encode_spec,
)
from opwire_protos.tensors import decode_inferred_dtype
from opwire_protos.v1 import shape_service_pb2 as shapes
from opwire_protos.v1 import spec_pb2

_VERDICTS: dict[Literal["yes", "no", "unknown"], shapes.Verdict.ValueType] = {
    "yes": shapes.VERDICT_YES,
    "no": shapes.VERDICT_NO,
    "unknown": shapes.VERDICT_UNKNOWN,
}


def encode_options(rules: Iterable[Rule], bind: Mapping[str, int] | None) -> shapes.InferOptions:
    return shapes.InferOptions(
        rules=[
            shapes.Rule(op=r.op, inputs=r.inputs, outputs=r.outputs, requires=r.requires)
            for r in rules
        ],
        bind=None if bind is None else shapes.Binding(sizes=bind),
        compact=True,
    )


def decode_rule(message: shapes.Rule) -> Rule:
    return Rule(message.op, list(message.inputs), list(message.outputs), list(message.requires))


def encode_symbol(symbol: Symbol) -> shapes.Symbol:
    return shapes.Symbol(
        name=symbol.name,
        lower=encode_dim(symbol.lower),
        upper=None if symbol.upper is None else encode_dim(symbol.upper),
        origin=symbol.origin,
        node=symbol.node,
        label=symbol.label,
        opaque=symbol.opaque,
    )


def decode_symbol(message: shapes.Symbol) -> Symbol:
    postfix.build_dim([message.name])  # Refuses what cannot be a name.
    lower = decode_dim(message.lower) if message.HasField("lower") else 0
    upper = decode_dim(message.upper) if message.HasField("upper") else None
    return Symbol(
        message.name, lower, upper, message.origin, message.node, message.label, message.opaque
    )


def encode_inference(inference: Inference, compact: bool = False) -> shapes.InferShapesResponse:
    dim_message = functools.cache(encode_dim)
    # A graph has far fewer Specs than values, and equal ones are mostly one object.
    distinct = {id(spec): spec for spec in (*inference.values.values(), *inference.outputs)}
    specs = {key: encode_spec(spec, dim_message) for key, spec in distinct.items()}
    response = shapes.InferShapesResponse(
        outputs=[specs[id(spec)] for spec in inference.outputs],
        symbols=map(encode_symbol, inference.symbols),
        diagnostics=inference.diagnostics,
        input_names=inference.input_names,
        output_names=inference.output_names,
        facts=map(encode_expression, inference.facts),
        memory=shapes.Memory(**vars(inference.memory)) if inference.memory else None,
    )
    if compact:
        table, positions = response.value_table, {key: n for n, key in enumerate(specs)}
        table.names.extend(inference.values)
        table.positions.extend([positions[id(spec)] for spec in inference.values.values()])
        table.specs.extend(specs.values())
    else:
        for name, spec in inference.values.items():
            response.values.add(name=name, spec=specs[id(spec)])
    response.constraints.extend(map(encode_constraint, inference.constraints))
    return response


def encode_constraint(each: Constraint) -> shapes.Constraint:
    condition = encode_expression(each.condition)
    return shapes.Constraint(
        condition=condition, node=each.node, reason=each.reason, assumed=each.assumed
    )


def decode_constraints(messages: Iterable[shapes.Constraint]) -> list[Constraint]:
    constraints = []
    for each in messages:
        condition = decode_condition(each.condition)
        if condition is False:
            raise InvalidArgument(f"{each.node}: {each.reason}, which cannot hold.", "BAD_SHAPE")
        if isinstance(condition, Formula):
            constraints.append(Constraint(condition, each.node, each.reason, each.assumed))
    return constraints


def decode_inference(response: shapes.InferShapesResponse) -> Inference:
    known: dict[str, Dim] = {}

    def dim_of(message: spec_pb2.Dim) -> Dim:
        if message.HasField("size"):
            return message.size
        if (text := message.expression.text) not in known:
            known[text] = decode_dim(message)
        return known[text]

    def spec_of(message: spec_pb2.Spec) -> Spec:
        dtype = decode_inferred_dtype(message.dtype)
        if message.unknown_rank:
            return Spec.unranked(dtype)
        values = tuple(map(dim_of, message.values.items)) if message.HasField("values") else None
        return Spec.of(map(dim_of, message.dims), dtype, values)

    constraints = decode_constraints(response.constraints)
    table = response.value_table
    specs = [*map(spec_of, table.specs)]
    values = dict(zip(table.names, map(specs.__getitem__, table.positions)))
    values.update((each.name, spec_of(each.spec)) for each in response.values)
    return Inference(
        outputs=[*map(spec_of, response.outputs)],
        values=values,
        constraints=constraints,
        symbols=[*map(decode_symbol, response.symbols)],
        diagnostics=list(response.diagnostics),
        input_names=list(response.input_names),
        output_names=list(response.output_names),
        facts=[fact for fact in map(decode_condition, response.facts) if isinstance(fact, Formula)],
        memory=_decode_memory(response.memory) if response.HasField("memory") else None,
    )


def _decode_memory(message: shapes.Memory) -> Memory:
    peak = message.peak_bytes if message.HasField("peak_bytes") else None
    return Memory(peak, message.peak_node, message.weight_bytes, message.exact)


def encode_answers(answers: Sequence[Answer]) -> shapes.AskResponse:
    response = shapes.AskResponse()
    for each in answers:
        sizes = None if each.counterexample is None else shapes.Binding(sizes=each.counterexample)
        response.answers.add(verdict=_VERDICTS[each.verdict], counterexample=sizes)
    return response


def decode_answer(message: shapes.Answer, names: Iterable[str]) -> Answer:
    """`names` puts a counterexample in order, which a map on the wire does not keep."""
    if message.verdict == shapes.VERDICT_NO:
        sizes = message.counterexample.sizes
        return Answer("no", {name: sizes[name] for name in names if name in sizes})
    return Answer("yes" if message.verdict == shapes.VERDICT_YES else "unknown")
