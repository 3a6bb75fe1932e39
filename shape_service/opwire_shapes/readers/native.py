"""The frontend for opwire's own graphs."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress

from opwire_ops import dtypes
from opwire_ops.building.binding import with_sizes
from opwire_ops.building.caller_symbols import declare_sizes, sizes_in
from opwire_ops.declaration.attributes import Attrs
from opwire_ops.declaration.constraint_set import ConstraintSet
from opwire_ops.declaration.op import OPS, Op
from opwire_ops.errors import CannotInfer, Error, InvalidArgument, suggestion
from opwire_ops.graph import Graph, Node
from opwire_ops.inference import Inference, Memory
from opwire_ops.spec import Spec
from opwire_ops.symbolic.facts import Facts
from opwire_shapes.contents.catalog import with_contents
from opwire_shapes.contents.context import Context
from opwire_shapes.contents.elements import is_dim
from opwire_shapes.contents.tensors import UNKNOWN, elements_of, has_sizes, public
from opwire_shapes.engine.custom import CustomCall, UnknownCall, read_rules
from opwire_shapes.engine.infer import Frontend, Options, infer
from opwire_shapes.engine.memory import NodeUse, peak_memory
from opwire_shapes.engine.values import Call, Step, Value
from opwire_shapes.engine.walk import Walk
from opwire_shapes.solver.graph_constraints import GraphConstraints

_MAX_GUESSED_RANK = 6


class OpCall(Call):
    """A call of one of the catalog's ops."""

    def __init__(self, op: Op, attrs: Attrs, node: Node, has_contents: bool) -> None:
        self._op, self._attrs, self._node = op, op.bind_attrs(attrs), node
        self._has_contents = has_contents
        self.negates = op.name == "logical_not"

    def input_names(self, step: Step) -> Sequence[str]:
        return [each.name for each in self._op.signature.inputs_for(len(step.inputs))]

    def infer(self, ctx: Context, inputs: Sequence[Spec | None]) -> Sequence[Spec]:
        op, bound = self._op, self._op.bind_inputs(inputs)
        if any(spec and spec.dtype == dtypes.UNKNOWN for spec in bound):
            raise CannotInfer("the dtype of an input is unknown.")
        plain = [
            spec and (self._as_sizes(ctx, spec, each.name) if each.is_size else public(spec))
            for each, spec in zip(op.signature.inputs_for(len(bound)), bound)
        ]
        outputs = op.infer(plain, self._attrs, ctx.solver, ctx.node)
        self._node.check_output_count(len(outputs))
        if not self._has_contents:
            return outputs
        return with_contents(ctx, op.name, outputs, [*filter(None, bound)], self._attrs)

    def _as_sizes(self, ctx: Context, spec: Spec, name: str) -> Spec:
        """`spec`, with a symbol for each element that only the data gives."""
        if (known := elements_of(spec)) is None or has_sizes(spec):
            return public(spec)
        if self._op.name == "reshape":  # Such an element may be -1.
            sizes = [
                c if is_dim(c) else ctx.fresh(f"size {n} of the result")
                for n, c in enumerate(known)
            ]
        else:
            sizes = [ctx.size(elem, f"the value of {name}") for elem in known]
        return Spec.of(spec.shape, spec.dtype, tuple(sizes))

    def guess(self, inputs: Sequence[Spec | None]) -> Sequence[Spec]:
        """Unranked outputs, with dtypes found from trial shapes, which never affect dtypes."""
        count, given = len(self._node.outputs), self._op.bind_inputs(inputs)
        for rank in range(_MAX_GUESSED_RANK):
            for size in (2, 1):
                specs = [spec and Spec.of([size] * rank, spec.dtype) for spec in given]
                with suppress(Error):
                    outs = self._op.infer(specs, self._attrs, ConstraintSet())
                    return [Spec.unranked(outs[min(n, len(outs) - 1)].dtype) for n in range(count)]
        return [UNKNOWN] * count


class _GraphFrontend(Frontend):
    def __init__(self, graph: Graph, options: Options, is_strict: bool) -> None:
        self._graph, self._rules = graph.lifted(), read_rules(options.rules)
        self._calls: dict[Hashable, Call] = {}
        self.inputs, self.outputs, self.is_strict = list(graph.inputs), graph.outputs, is_strict
        options.budget.spend(len(graph.nodes))

    def declare(self, solver: GraphConstraints) -> None:
        declare_sizes(solver, sizes_in(self._graph), self._graph.sizes)

    def memory(self, specs: Mapping[str, Spec], facts: Facts) -> Memory:
        uses = (NodeUse(n.name or n.op, n.inputs, n.outputs) for n in self._graph.nodes)
        return peak_memory(specs, uses, set(self.outputs), (), facts)

    def run(self, walk: Walk) -> Mapping[str, Value]:
        values = walk.inputs(self._graph.inputs)
        for node in self._graph.nodes:
            step = Step(node.op, node.name or node.op, [*map(values.get, node.inputs)])
            try:
                call = self._call_of(node, values)
            except InvalidArgument as error:
                raise step.blamed(error) from None
            for value in walk.apply(call, step, node.outputs):
                if value.name:
                    values[value.name] = value
        return values

    def _call_of(self, node: Node, values: Mapping[str, Value]) -> Call:
        attrs, sizes, count = node.attrs, self._graph.sizes, len(node.outputs)
        if sizes and attrs:
            if any(values[name].spec.dims is None for name in self._graph.reads(node)):
                return _Blocked(count)
            if node.op in OPS:
                attrs = OPS[node.op].bind_attrs(attrs)
            attrs = with_sizes(attrs, sizes, lambda name: values[name].spec)
        key = (node.op, repr(attrs) if attrs else "", count)
        if (call := self._calls.get(key)) is None:
            if node.op in self._rules:
                call = CustomCall(self._rules[node.op], attrs, count)
            elif node.op in OPS:
                call = OpCall(OPS[node.op], attrs, node, has_contents=not self.is_strict)
            else:
                call = UnknownCall(count, suggestion(node.op, OPS))
            self._calls[key] = call
        return call


class _Blocked(UnknownCall):
    """A call that needs a dim of a value whose rank is unknown."""

    def infer(self, ctx: Context, inputs: Sequence[Spec | None]) -> Sequence[Spec]:
        return self.guess(inputs)


def infer_graph(graph: Graph, options: Options | None = None) -> Inference:
    """The Spec of every value in `graph`, and the constraints under which they hold."""
    options = options or Options()
    return infer(_GraphFrontend(graph, options, is_strict=False), options)


def infer_call(graph: Graph, options: Options | None = None) -> Inference:
    """`infer_graph` for a graph of one call. Raises if an output cannot be described."""
    options = options or Options()
    return infer(_GraphFrontend(graph, options, is_strict=True), options)
