"""Walks a model's graph, its functions and its subgraphs."""

from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from opwire_ops import dtypes
from opwire_ops.building.caller_symbols import declare_sizes
from opwire_ops.errors import InvalidArgument, quote
from opwire_ops.inference import Inference, Memory
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Formula
from opwire_ops.symbolic.facts import Facts
from opwire_shapes.contents.tensors import UNKNOWN
from opwire_shapes.engine.custom import CustomCall, UnknownCall, read_rules
from opwire_shapes.engine.infer import Frontend, Options, infer
from opwire_shapes.engine.values import Call, Step, Value
from opwire_shapes.engine.walk import Walk
from opwire_shapes.limits import EXPANDED_NODES, MAX_NESTING, MAX_NODES, check_count
from opwire_shapes.readers.onnx import ops as _registers_rules  # noqa: F401
from opwire_shapes.readers.onnx.calls import OnnxCall
from opwire_shapes.readers.onnx.control_flow import CONTROL_FLOW
from opwire_shapes.readers.onnx.decoding import (
    dtype_of,
    malformed,
    spec_of_sparse,
    spec_of_tensor,
    text_of,
)
from opwire_shapes.readers.onnx.memory import memory_of
from opwire_shapes.readers.onnx.names import DimNames
from opwire_shapes.readers.onnx.registry import LOWERINGS, RULES
from opwire_shapes.readers.onnx.schemas import Schema, schema_of
from opwire_shapes.readers.onnx.subgraphs import Body, ControlFlowNode
from opwire_shapes.readers.onnx.trace import Subgraphs, Trace, TracedNode
from opwire_shapes.solver.graph_constraints import GraphConstraints

Values = MutableMapping[str, Value]


def read_model(serialized: bytes) -> ModelProto:
    try:
        model = ModelProto.FromString(serialized)
    except Exception:  # Each of protobuf's parsers has its own errors.
        raise malformed("it is not a ModelProto, or nests too deeply") from None
    if not model.HasField("graph"):
        raise malformed("it has no graph")
    return model


def _opset(imports: Iterable[onnx.OperatorSetIdProto], default: int = 0) -> int:
    versions = [each.version for each in imports if each.domain in ("", "ai.onnx")]
    return min(max(0, *versions), 2**31 - 1) if versions else default


@dataclass(frozen=True)
class Location:
    """The context of a list of nodes: the main graph, or a nested function or subgraph."""

    opset: int
    prefix: str = ""
    depth: int = 0
    attributes: Mapping[str, AttributeProto] | None = None
    declared: Mapping[str, onnx.TypeProto] = field(default_factory=dict)
    trace: Trace = field(default_factory=Trace)

    def inside(self, node: str) -> "Location":
        check_count(self.depth + 1, "nested subgraphs and functions", MAX_NESTING)
        return replace(self, prefix=f"{node}/", depth=self.depth + 1, declared={}, trace=Trace())


def _weights(graph: GraphProto) -> set[str]:
    return {
        each.name for each in (*graph.initializer, *(s.values for s in graph.sparse_initializer))
    }


def _declarations(graph: GraphProto) -> dict[str, onnx.TypeProto]:
    return {each.name: each.type for each in (*graph.value_info, *graph.output)}


def _label(node: NodeProto) -> str:
    return text_of(node.name) or f"{text_of(node.op_type)}:{next(filter(None, node.output), '')}"


class ModelFrontend(Frontend):
    """The frontend for a model.

    Attributes:
        walk, trace: Those of the last run.
    """

    def __init__(self, model: ModelProto, options: Options) -> None:
        self._model, self._budget = model, options.budget
        self._rules = read_rules(options.rules)
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._versions = {each.domain: min(each.version, 2**31 - 1) for each in model.opset_import}
        self._sizes: dict[Hashable, int] = {}
        self._calls: dict[Hashable, Call] = {}
        graph = model.graph
        self.outputs = [text_of(each.name) for each in graph.output]
        self._weights = _weights(graph)
        inputs = [each for each in graph.input if each.name not in self._weights]
        self._names = DimNames(inputs, reads_expressions=not self.is_unconditional)
        facts = (fact for fact in options.assume if isinstance(fact, Formula))
        self._names.name_scalars({*(options.bind or ()), *(s for f in facts for s in f.symbols)})
        self.declared_inputs = self._names.specs
        self.inputs = list(self._names.specs)
        if len(self._names.specs) < len(inputs) or "" in self._names.specs:
            raise malformed("an input has no name, or two have the same")

    def declare(self, solver: GraphConstraints) -> None:
        for symbol in self._names.symbols():
            solver.declare(symbol)
        declare_sizes(solver, ((location, size, True) for location, size in self._names.places()))

    def memory(self, specs: Mapping[str, Spec], facts: Facts) -> Memory:
        names = {value: name for name, value in self._reported.items()}
        return memory_of(self._model, self.trace, names, specs, facts)

    def run(self, walk: Walk) -> Mapping[str, Value]:
        self.walk, graph = walk, self._model.graph
        self._reported = values = walk.inputs(self._names.specs)
        location = Location(_opset(self._model.opset_import), declared=_declarations(graph))
        self.trace = location.trace
        self._run_graph(graph, values, location, [*values.values()])
        for prefix, inner in self.trace.subgraphs():
            for value in inner.values():  # Subgraphs that are not nested may repeat a name.
                values[prefix + value.name if value.name in values else value.name] = value
        if self._model.ir_version >= 4:
            for each in graph.input:
                spec = values[each.name].spec
                if each.name in self._weights and spec.values and spec.dtype in dtypes.INDEX:
                    walk.add_diagnostic(
                        f"the input {each.name} is taken to keep its default.", "default"
                    )
        return values

    def _run_graph(
        self, graph: GraphProto, values: Values, location: Location, inputs: Sequence[Value]
    ) -> list[Value]:
        self._budget.spend(len(graph.initializer))
        trace = location.trace
        for tensor in graph.initializer:
            name = text_of(tensor.name)
            values[name] = self.walk.value(spec_of_tensor(tensor), name)
            trace.weights.append((values[name], tensor))
        for sparse in graph.sparse_initializer:
            name = text_of(sparse.values.name)
            values[name] = self.walk.value(spec_of_sparse(sparse), name)
            trace.weights.append((values[name], sparse))
        outputs = [each.name for each in graph.output]
        self._run_body(graph.node, outputs, values, location)
        trace.inputs, trace.outputs = inputs, (found := _found(outputs, values, "an output"))
        return found

    def _run_body(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], values: Values, location: Location
    ) -> None:
        """Infer the nodes of a graph or a function, whose results are called `outputs`."""
        self._run_nodes(nodes, values, location)

    def _run_nodes(self, nodes: Sequence[NodeProto], values: Values, location: Location) -> None:
        """Infer `nodes` in order, adding their outputs to `values`. This is the hot path."""
        self._budget.spend(len(nodes) + 1)
        calls, apply, opset, prefix = self._calls, self.walk.apply, location.opset, location.prefix
        own = values.maps[0] if isinstance(values, ChainMap) else values
        for node in nodes:
            op, names, label = node.op_type, node.output[:], node.name
            if not label or type(label) is not str:
                label = _label(node)
            try:
                inputs = [values[name] if name else None for name in node.input[:]]
            except KeyError as missing:
                problem = f"{quote(missing.args[0])} is read before it is defined"
                raise Step(op, prefix + label, ()).blamed(malformed(problem)) from None
            step = Step(op, prefix + label, inputs)
            attributes: Sequence[AttributeProto] = node.attribute[:]
            if location.attributes is not None:
                attributes = [*_resolved(attributes, location.attributes)]
            key = (op, node.domain, opset, len(names), *[a.SerializeToString() for a in attributes])
            try:
                if (call := calls.get(key)) and not (self.is_lowered and _is_partly_lowered(call)):
                    traced = TracedNode(step, node.domain, call, apply(call, step, names))
                else:
                    found = self._run_new(node, attributes, step, key, values, location)
                    traced = TracedNode(step, node.domain, *found)
                location.trace.nodes.append(traced)
                for value in traced.outputs:
                    if value.name:
                        if text_of(value.name) in own:
                            raise malformed(f"{quote(value.name)} is defined twice")
                        own[value.name] = value
            except InvalidArgument as error:
                raise step.blamed(error) from None

    def _run_new(
        self,
        node: NodeProto,
        attributes: Sequence[AttributeProto],
        step: Step,
        key: Hashable,
        values: Values,
        location: Location,
    ) -> tuple[Call | Subgraphs | Trace, list[Value]]:
        """Infer a node whose call is not cached yet, or cannot be."""
        op, domain, names = text_of(node.op_type), text_of(node.domain), node.output[:]
        is_default = domain in ("", "ai.onnx")
        function = self._functions.get((domain, op, node.overload))
        if is_default:
            schema = schema_of(op, "", location.opset)
        else:
            schema = None if function else schema_of(op, domain, self._versions.get(domain, 1))
        if schema and schema.is_obsolete(attributes):
            schema = None
        declared = self._rules.get(f"{domain}.{op}") or self._rules.get(op)
        if schema and self.is_lowered and (body := _expansion(schema, node, attributes, step)):
            schema, function = None, body
        if declared:
            attrs = {each.name: each.i for each in attributes if each.type == AttributeProto.INT}
            self._calls[key] = CustomCall(declared, attrs, len(names))
        elif schema and schema.name in RULES:
            self._calls[key] = OnnxCall(RULES[schema.name], schema, attributes, len(names))
        elif schema and schema.name in CONTROL_FLOW:
            schema.check_counts(step.inputs, len(names))
            attrs, traces = schema.attributes(attributes), dict[str, Trace]()
            inner = location.inside(step.node)
            for name, graph in attrs.items():
                if isinstance(graph, GraphProto):
                    attrs[name] = self._body(graph, values, inner, name, traces)
            specs = CONTROL_FLOW[op](ControlFlowNode(self.walk, step, len(names)), attrs)
            outputs = [self.walk.value(spec, name, step) for spec, name in zip(specs, names)]
            return Subgraphs(attrs, traces), outputs
        elif function:
            return self._call_function(function, attributes, step, names, location)
        elif is_default and not location.opset:
            raise malformed("it imports no version of the default domain")
        else:
            return UnknownCall(len(names)), self._run_unknown(domain, step, names, location)
        return self._calls[key], self.walk.apply(self._calls[key], step, names)

    def _body(
        self,
        graph: GraphProto,
        outer: Values,
        location: Location,
        key: str,
        traces: dict[str, Trace],
    ) -> Body:
        """A subgraph, whose last inference is kept as ``traces[key]``."""
        weights, location = _weights(graph), replace(location, declared=_declarations(graph))

        def run(inputs: Sequence[Spec]) -> list[Value]:
            names = [text_of(each.name) for each in graph.input]
            if len(names) != len(inputs):  # Old models list their initializers as inputs.
                names = [name for name in names if name not in weights]
            if len(names) != len(inputs):
                raise malformed(f"a subgraph has {len(names)} inputs, where it needs {len(inputs)}")
            own = [self.walk.value(spec, name) for name, spec in zip(names, inputs)]
            maps = outer.maps if isinstance(outer, ChainMap) else [outer]
            values = ChainMap(dict(zip(names, own)), *maps)
            outputs = self._run_graph(graph, values, here := replace(location, trace=Trace()), own)
            traces[key] = here.trace
            return outputs

        tensors = [each.type.tensor_type for each in graph.input]
        ranks = [len(each.shape.dim) if each.HasField("shape") else None for each in tensors]
        types = [dtype_of(each.type.tensor_type.elem_type) for each in graph.output]
        return Body(run, lambda: traces.pop(key, None), ranks, types)

    def _call_function(
        self,
        function: FunctionProto,
        attributes: Sequence[AttributeProto],
        step: Step,
        names: Sequence[str],
        location: Location,
    ) -> tuple[Trace, list[Value]]:
        if len(step.inputs) > len(function.input) or len(names) > len(function.output):
            raise malformed("the node has more inputs or outputs than its function")
        check_count(self._expanded_size(function, location.depth), EXPANDED_NODES, MAX_NODES)
        # An input that is left out is there, with no value.
        given = dict.fromkeys(function.input) | dict(zip(function.input, step.inputs))
        values: Values = given  # type: ignore[assignment]
        inner = replace(
            location.inside(step.node),
            opset=_opset(function.opset_import, location.opset),
            attributes={each.name: each for each in (*function.attribute_proto, *attributes)},
        )
        wanted = [own for own, name in zip(function.output, names) if name]
        self._run_body(function.node, wanted, values, inner)
        inner.trace.outputs = _found(wanted, values, "a function's output")
        found, unused = iter(inner.trace.outputs), self.walk.value(UNKNOWN, "")
        results = (next(found) if name else unused for name in names)
        return inner.trace, [Value(v.spec, v.number, n, v.step) for v, n in zip(results, names)]

    def _expanded_size(self, function: FunctionProto, depth: int) -> int:
        """The fewest nodes that a call of `function` visits. A few can expand to billions."""
        key = (function.domain, function.name, function.overload)
        if key not in self._sizes:
            self._sizes[key] = 0  # Recursion is refused when it runs.
            callees = (
                self._functions.get((n.domain, n.op_type, n.overload)) for n in function.node
            )
            inner = [
                self._expanded_size(f, depth + 1) for f in callees if f and depth < MAX_NESTING
            ]
            self._sizes[key] = len(function.node) + sum(inner)
        return self._sizes[key]

    def _run_unknown(
        self, domain: str, step: Step, names: Sequence[str], location: Location
    ) -> list[Value]:
        """The outputs of an op with no rule, as the model declares them, if it does."""
        specs = [self._declared(location.declared.get(name), name, step) for name in names]
        is_declared = any(spec.dims is not None for spec in specs)
        advice = f" Its domain is {domain}." if domain else ""
        advice += " The shapes that the model declares for it are trusted." * is_declared
        self.walk.apply(UnknownCall(0, advice), step, ())
        return [self.walk.value(spec, name, step) for spec, name in zip(specs, names)]

    def _declared(self, kind: onnx.TypeProto | None, name: str, step: Step) -> Spec:
        opaque = self.walk.solver.opaque
        return self._names.tensor_spec(
            kind or onnx.TypeProto(), lambda n: opaque(f"axis {n} of {name}", step.node)
        )


def _is_partly_lowered(call: Call) -> bool:
    """Whether the inputs decide if the call is lowered, or replaced by its schema's function."""
    entry = LOWERINGS.get(call.schema.name) if isinstance(call, OnnxCall) else None
    return not entry or entry.covers is not None


def _expansion(
    schema: Schema, node: NodeProto, attributes: Sequence[AttributeProto], step: Step
) -> FunctionProto | None:
    """The schema's function for a node that no lowering takes."""
    entry, specs = (
        LOWERINGS.get(schema.name),
        [value.spec if value else None for value in step.inputs],
    )
    if schema.name in CONTROL_FLOW or (entry and not entry.covers):
        return None
    schema.check_counts(specs, len(node.output))
    attrs = {**schema.attributes(attributes), "outputs": node.output[:]}
    if entry and entry.covers and entry.covers(attrs, specs):
        return None
    resolved = NodeProto(op_type=node.op_type, input=node.input, output=node.output)
    resolved.attribute.extend(attributes)
    return schema.function(resolved, specs)


def _found(names: Sequence[str], values: Values, what: str) -> list[Value]:
    for name in names:
        if not values.get(name):
            raise malformed(f"{what}, {quote(name)}, is not defined")
    return [values[name] for name in names]


def _resolved(
    attributes: Iterable[AttributeProto], given: Mapping[str, AttributeProto]
) -> Iterator[AttributeProto]:
    """The attributes of a node in a function, with the caller's in place of references."""
    for attribute in attributes:
        if not attribute.ref_attr_name:
            yield attribute
        elif attribute.ref_attr_name in given:
            copy = AttributeProto()
            copy.CopyFrom(given[attribute.ref_attr_name])
            copy.name = text_of(attribute.name)
            yield copy


def reads(node: NodeProto) -> Iterator[str]:
    """The names that a node reads, and those that its subgraphs do."""
    yield from node.input
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield from (each.name for each in attribute.g.output)
            yield from (name for inner in attribute.g.node for name in reads(inner))


@dataclass(frozen=True, kw_only=True)
class ModelInference(Inference):
    """An Inference with the options that it was made with."""

    options: Options


def infer_model(model: ModelProto, options: Options | None = None) -> ModelInference:
    """The Spec of every value in the main graph, and the constraints under which they hold."""
    options = options or Options()
    return ModelInference(**vars(infer(ModelFrontend(model, options), options)), options=options)


def labels_of(model: ModelProto) -> dict[str, str]:
    """The symbol for each name of an input's dim that is not an identifier."""
    weights = _weights(model.graph)
    names = DimNames([each for each in model.graph.input if each.name not in weights])
    return {symbol.label: symbol.name for symbol in names.symbols() if symbol.label}
