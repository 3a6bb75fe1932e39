"""Rewrites a model as catalog graphs, from the trace of its inference."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnx import ModelProto, SparseTensorProto, TensorProto, numpy_helper

from opwire_ops import dtypes
from opwire_ops.declaration.value import Value as CatalogValue
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import BadDtype, CannotInfer, Error, InvalidArgument, ShapeError
from opwire_ops.lowered_model import LoweredModel
from opwire_ops.spec import MAX_RANK, Spec
from opwire_ops.symbolic import Dim, Expr, Formula, substitute
from opwire_ops.symbolic.conditions import indicator
from opwire_shapes.contents.tensors import SequenceSpec, elements_of, small_count
from opwire_shapes.engine.infer import Options, infer
from opwire_shapes.engine.values import Step, Value
from opwire_shapes.engine.walk import Walk
from opwire_shapes.limits import Budget
from opwire_shapes.lowering.builder import ModelBuilder, Tensor, symbol_name
from opwire_shapes.lowering.operands import NeedsValue, Unsupported, refuse_if, vector
from opwire_shapes.readers.onnx.calls import OnnxCall
from opwire_shapes.readers.onnx.decoding import CODES, malformed
from opwire_shapes.readers.onnx.lower_control_flow import lower_control_flow
from opwire_shapes.readers.onnx.model import ModelFrontend
from opwire_shapes.readers.onnx.names import DimNames
from opwire_shapes.readers.onnx.ops.creation import stored_tensor
from opwire_shapes.readers.onnx.registry import LOWERINGS, Node
from opwire_shapes.readers.onnx.trace import Subgraphs, Trace, TracedNode

_READ_ONLY_SHAPES = ("Shape", "Size")
_MAX_LISTED_REFUSALS = 100
# What Python raises when a lowering meets inputs or attributes that its op cannot have.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class _Frontend(ModelFrontend):
    is_lowered = True


class _Lowerer:
    """Lowers traces. It goes on after a node that fails, so that all failures are found at once.

    Attributes:
        refused: For each op or feature that cannot run, the nodes that have it.
        undecided: The nodes that need to know more of the model's inputs, and their errors.
    """

    def __init__(self, walk: Walk, symbols: Sequence[str]) -> None:
        self._walk, solver = walk, walk.solver
        self.builder = ModelBuilder({*solver.symbols, *solver.retired})
        self.values: dict[Value, Any] = {}
        self.refused: dict[str, list[str]] = {}
        self.undecided: list[tuple[Step, CannotInfer]] = []
        self._own = set(symbols)
        # The builder's dim for each of the inference's symbols that depend on data.
        self._sizes = ChainMap[str, Dim]()

    def spec_of(self, value: Value) -> Spec:
        return self._walk.simplified(value.spec)

    def _converted(self, elem: object) -> Any:
        """A dim or an element in the builder's terms. None if it has no value there yet."""
        if isinstance(elem, Formula):
            elem = indicator(self._walk.solver.facts.reduce(elem))
        if not isinstance(elem, Expr):
            return elem if isinstance(elem, int | float) else None
        others = [name for name in elem.symbols if name not in self._own]
        if not all(name in self._sizes for name in others):
            return None
        return substitute(elem, {name: self._sizes[name] for name in others}) if others else elem

    def _shape(self, spec: Spec) -> tuple[Dim, ...] | None:
        shape = (*map(self._converted, spec.dims or ()),)
        return None if spec.dims is None or None in shape else shape

    def _elements(self, spec: Spec) -> list[Any] | None:
        known = () if spec.dims and small_count(spec.dims) == 0 else elements_of(spec)
        return None if known is None else [*map(self._converted, known)]

    def described(self, result: Any, spec: Spec) -> Any:
        """`result` with its inferred Spec, and with symbols for the dims that data gives."""
        if not isinstance(result, Tensor) or spec.dims is None:
            return result
        own = result.spec.dims
        if own is not None and (len(own) != spec.rank or _differ(own, spec.dims)):
            raise ShapeError(f"its result is {result.spec}, where ONNX defines {spec}.")
        shape = []
        for axis, dim in enumerate(spec.dims):
            size = own[axis] if own and type(own[axis]) is int else self._converted(dim)
            if size is None:
                is_short = own and (result.literal or symbol_name(own[axis]))
                size = own[axis] if own and is_short else self.builder.measured(result, axis)
            if (name := symbol_name(dim)) and self._converted(dim) is None:
                self._sizes[name] = size
            shape.append(size)
        tensor = result.described(Spec.of(shape, result.dtype))
        if (elements := self._elements(spec)) is not None:
            tensor.elements = elements
        return tensor

    def define(self, value: Value, result: Any) -> None:
        self.values[value] = result = self.described(result, self.spec_of(value))
        if isinstance(result, Tensor):
            result.source = value

    def inline(self, trace: Trace, inputs: Sequence[Any] = ()) -> list[Any]:
        """The outputs of a trace, whose nodes are recorded in the current block."""
        for value, given in zip(trace.inputs, inputs):
            self.define(value, given)
        for value, tensor in trace.weights:
            self._guarded(Step("a weight", value.name, ()), [value], self._weight, value, tensor)
        for node in trace.nodes:
            self._walk.solver.budget.check()
            self._guarded(node.step, node.outputs, self._results, node)
        return [self.values[value] for value in trace.outputs]

    def nested(self, trace: Trace, inputs: Sequence[Any] = ()) -> list[Any]:
        """`inline`, in a block whose sizes mean nothing outside it."""
        self._sizes = self._sizes.new_child()
        try:
            return self.inline(trace, inputs)
        finally:
            self._sizes = self._sizes.parents

    def _guarded(self, step: Step, outputs: Sequence[Value], lower: Any, *given: object) -> None:
        self.builder.label = step.node
        try:
            for value, result in zip(outputs, lower(*given), strict=True):
                if value.name:
                    self.define(value, result)
            return
        except CannotInfer as error:
            self.undecided.append((step, error))
        except Unsupported as error:
            self.refused.setdefault(f"{step.op} {error}".strip(), []).append(step.node)
        except _MALFORMED as error:
            inputs = (self.values.get(value) for value in step.inputs if value)
            specs = [each.spec for each in inputs if isinstance(each, Tensor)]
            specs += [each.spec for each in outputs if each.spec.dtype == dtypes.UNKNOWN]
            if any(spec.dims is None for spec in specs):
                self.undecided.append((step, CannotInfer("the rank of an operand is unknown.")))
            elif not (self.refused or self.undecided):  # Else a stand-in may be the cause.
                if isinstance(error, BadDtype):
                    self.refused[f"{step.op}, whose {str(error).partition('. ')[0]}"] = [step.node]
                elif isinstance(error, Error):
                    raise step.blamed(error) from None
                else:
                    problem = f"its inputs or attributes do not fit the op ({error})"
                    raise step.blamed(malformed(problem)) from None
        for value in outputs:
            self.define(value, self.builder.parameter(Spec.unranked(value.spec.dtype)))

    def _weight(self, value: Value, tensor: TensorProto | SparseTensorProto) -> list[Any]:
        _refuse_foreign([value])
        return [stored_tensor(self.builder, tensor)]

    def _folded(self, spec: Spec) -> CatalogValue | None:
        """A tensor of integers that inference has computed, which takes no node of the model."""
        elements = self._elements(spec) if spec.dtype in (*dtypes.INTEGER, "bool") else None
        if elements is None or None in elements:
            return None
        if len(elements) == 1 and isinstance(elements[0], Expr):
            return self.builder.full(spec.shape, elements[0], "int64").astype(spec.dtype)
        if Expr in map(type, elements):
            return vector(self.builder, elements, spec.dtype).reshape(spec.shape)
        return self.builder.constant(dtypes.store(elements, spec.dtype).reshape(spec.sizes))

    def _results(self, node: TracedNode) -> Sequence[Any]:
        step, domain, call, outputs = node
        if isinstance(call, Trace):
            found = iter(self.inline(call))
            return [next(found) if value.name else None for value in outputs]
        inputs = [value and self.values[value] for value in step.inputs]
        if isinstance(call, Subgraphs):
            return lower_control_flow(self, node, inputs)
        if not (isinstance(call, OnnxCall) and (entry := LOWERINGS.get(call.schema.name))):
            if (
                isinstance(call, OnnxCall)
                and call.schema.has_function_of_inputs
                and not all(value.spec.is_concrete for value in step.inputs if value)
            ):
                raise CannotInfer("its definition depends on the sizes of its inputs.")
            raise Unsupported(f"of {domain}" if domain else "")
        _refuse_foreign([*filter(None, step.inputs), *outputs])
        specs = [*map(self.spec_of, outputs)]
        if len(specs) == 1 and (folded := self._folded(specs[0])):
            return [folded]
        for name in call.unread_attributes(entry.keywords):
            raise Unsupported(f"with the attribute {name}")
        facts = {**call.facts, "out_dtype": specs[0].dtype, "stored": call.attributes}
        keywords = {name: facts[name] for name in entry.keywords if name in facts}
        if entry.widens:
            inputs = [each and _widened(each) for each in inputs]
        wanted = [bool(value.name) for value in outputs]
        results = entry.lower(
            Node(self.builder, self._shape(specs[0]), wanted), *inputs, **keywords
        )
        results = [*results] if isinstance(results, list | tuple) else [results]
        results += [None] * (len(outputs) - len(results))
        for n, spec in enumerate(specs):
            refuse_if(wanted[n] and results[n] is None, f"with the output number {n + 1}")
            if isinstance(results[n], Tensor) and spec.dtype != dtypes.UNKNOWN:
                wide, results[n] = results[n], results[n].astype(spec.dtype)
                if entry.widens and spec.dtype in dtypes.HALF and wide.dtype == "float32":
                    results[n].unrounded = wide
        return results[: len(outputs)]


def _differ(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return any(type(x) is type(y) is int and x != y for x, y in zip(a, b))


def _widened(tensor: Tensor) -> Tensor:
    if tensor.dtype not in dtypes.HALF:
        return tensor
    wide: Any = tensor.unrounded or tensor.widened()
    wide = (
        wide.described(Spec.of(tensor.shape, wide.dtype))
        if tensor.spec.dims
        else wide.described(wide.spec)
    )
    wide.elements, wide.source = tensor.elements, tensor.source
    return wide  # type: ignore[no-any-return]


def _refuse_foreign(values: Sequence[Value]) -> None:
    for dtype in (value.spec.dtype for value in values):
        refuse_if(dtype in dtypes.FOREIGN and dtype != dtypes.UNKNOWN, f"of dtype {dtype}")


def _may_hold_sizes(spec: Spec) -> bool:
    return spec.dtype not in dtypes.INEXACT and small_count(spec.dims, MAX_RANK) is not None


def _deciding_inputs(step: Step, error: CannotInfer, inputs: Sequence[Value]) -> Iterator[str]:
    """The small inputs of the model whose contents would give a node what it needs."""
    needs_value = isinstance(error, NeedsValue)
    unread = [error.tensor.source] if isinstance(error, NeedsValue) else [*step.inputs]
    seen = set()
    while unread:
        if (value := unread.pop()) and value not in seen:
            seen.add(value)
            if value.step and value.step.op not in _READ_ONLY_SHAPES:
                unread += value.step.inputs
    for value in inputs:
        is_small = small_count(value.spec.dims) is not None
        if value in seen and (is_small if needs_value else _may_hold_sizes(value.spec)):
            yield value.name


def _with_actual_inputs(
    model: ModelProto, shapes: Mapping[str, Spec], values: Mapping[str, HostArray]
) -> None:
    """Give some inputs their actual dims and no default, and make constants of others."""
    graph, given = model.graph, {*shapes, *values}
    if unknown := given.difference(each.name for each in graph.input):
        raise InvalidArgument(f"the model has no input {min(unknown)!r}.")
    kept = [each for each in graph.initializer if each.name not in given]
    if len(kept) < len(graph.initializer):
        del graph.initializer[:]
        graph.initializer.extend(kept)
    for each in graph.input:
        if spec := shapes.get(each.name):
            tensor = each.type.tensor_type
            tensor.Clear()
            tensor.elem_type = CODES[spec.dtype]
            tensor.shape.SetInParent()
            for size in spec.sizes:
                tensor.shape.dim.add(dim_value=size)
    graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in values.items())


def _refusal(refused: Mapping[str, Sequence[str]]) -> InvalidArgument:
    listed = [
        f"{what} (at {nodes[0]}{f' and {len(nodes) - 1} more' * (len(nodes) > 1)})"
        for what, nodes in [*refused.items()][:_MAX_LISTED_REFUSALS]
    ]
    return InvalidArgument(f"opwire cannot run: {'; '.join(listed)}.", "UNSUPPORTED_OP")


def lower_model(
    model: ModelProto, shapes: Mapping[str, Spec], values: Mapping[str, HostArray], budget: Budget
) -> LoweredModel:
    """The model as catalog graphs, for inputs that have any `shapes` and `values` given.

    This changes `model`.
    """
    _with_actual_inputs(model, shapes, values)
    options = Options(budget=budget)
    inference = infer(frontend := _Frontend(model, options), options)
    trace, declared = frontend.trace, frontend.declared_inputs
    lowerer = _Lowerer(frontend.walk, [s.name for s in inference.symbols if not s.data_dependent])
    for role, ends in (("input", trace.inputs), ("output", trace.outputs)):
        for value in ends:
            is_sequence = isinstance(value.spec, SequenceSpec)
            is_unknown = role == "output" and value.spec.dtype == dtypes.UNKNOWN
            if is_sequence or (value.spec.dtype in dtypes.FOREIGN and not is_unknown):
                kind = (
                    "is a sequence or optional" if is_sequence else f"has dtype {value.spec.dtype}"
                )
                lowerer.refused.setdefault(f"an {role} that {kind}", []).append(value.name)
    arguments = [
        lowerer.builder.argument(v.name, Spec.unranked(v.spec.dtype)) for v in trace.inputs
    ]
    outputs = lowerer.inline(trace, arguments)
    if lowerer.refused:
        raise _refusal(lowerer.refused)
    defaults = {each.name for each in model.graph.initializer if model.ir_version >= 4}
    optional = DimNames([each for each in model.graph.input if each.name in defaults]).specs
    lowered = LoweredModel(
        declared,
        {name: spec for name, spec in optional.items() if spec.dtype in dtypes.ANY},
        [*zip(inference.output_names, inference.outputs)],
        inference.constraints,
        None,
    )
    if not lowerer.undecided:
        return replace(lowered, executable=lowerer.builder.finish(outputs))
    needed = {
        n: 0 for each in lowerer.undecided[:64] for n in _deciding_inputs(*each, trace.inputs)
    }
    if not needed and all(spec.is_concrete for spec in declared.values()):
        needed = {value.name: 0 for value in trace.inputs if _may_hold_sizes(value.spec)}
    if not needed and all(spec.is_concrete for spec in declared.values()):
        step, error = lowerer.undecided[0]
        raise _refusal({f"{step.op}, since {str(error).rstrip('.')}": [step.node]})
    return replace(lowered, needed_values=[*needed])
